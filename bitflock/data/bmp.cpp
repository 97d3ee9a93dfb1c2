#include "bitflock/data/image_formats.h"

#include <array>
#include <bit>

#include "bitflock/base/error.h"
#include "bitflock/data/header.h"

namespace bitflock {
namespace {

constexpr std::int64_t kFileHeader = 14;
constexpr std::int64_t kOs2Header = 12;

enum Coding : std::uint8_t {
  kPlain = 0,
  kRuns8 = 1,
  kRuns4 = 2,
  kFields = 3,
  kFieldsWithAlpha = 6
};

std::int64_t field(std::string_view bytes, std::int64_t at, std::size_t size) {
  return number_at(bytes, at, size, false);
}

bool is_os2(std::string_view bytes) { return field(bytes, kFileHeader, 4) == kOs2Header; }

// Negative if the top row comes first.
std::int64_t signed_height(std::string_view bytes) {
  return is_os2(bytes) ? field(bytes, 20, 2) : static_cast<std::int32_t>(field(bytes, 22, 4));
}

class Reader {
 public:
  explicit Reader(std::string_view bytes)
      : bytes_(bytes),
        bits_(field(bytes, is_os2(bytes) ? 24 : 28, 2)),
        coding_(is_os2(bytes) ? std::int64_t{kPlain} : field(bytes, 30, 4)),
        top_first_(signed_height(bytes) < 0),
        raster_{bmp_size(bytes)} {
    Image::require_within_limit(raster_.size.height, raster_.size.width);
    const std::int64_t start = field(bytes, 10, 4);
    require(start <= std::ssize(bytes));
    pixels_ = bytes.substr(start);
  }

  Raster read() && {
    const bool indexed = bits_ == 1 || bits_ == 2 || bits_ == 4 || bits_ == 8;
    const bool has_fields = coding_ == kFields || coding_ == kFieldsWithAlpha;
    raster_.is_colour = bits_ == 16 || bits_ == 24 || bits_ == 32;
    if ((coding_ == kRuns8 && bits_ == 8) || (coding_ == kRuns4 && bits_ == 4)) {
      read_runs();
    } else if ((indexed && coding_ == kPlain) ||
               (raster_.is_colour && (coding_ == kPlain || has_fields))) {
      read_rows();
    } else {
      throw InputError("it is a BMP file of an unknown kind, with {} bits and compression {}",
                       bits_, coding_);
    }
    if (indexed) {
      read_palette();
    } else if (has_fields) {
      unpack({field(bytes_, 54, 4), field(bytes_, 58, 4), field(bytes_, 62, 4)});
    } else {
      unpack(bits_ == 16 ? Masks{0x7c00, 0x3e0, 0x1f} : Masks{0xff0000, 0xff00, 0xff});
    }
    return std::move(raster_);
  }

 private:
  using Masks = std::array<std::int64_t, 3>;

  static void require(bool is_there) {
    if (!is_there) throw InputError("the file is truncated");
  }

  // Runs may reach past a row's end, into its padding.
  void set(std::int64_t row, std::int64_t column, std::int64_t value) {
    const auto [height, width] = raster_.size;
    if (row < height && column < width)
      raster_.values[(top_first_ ? row : height - 1 - row) * width + column] =
          static_cast<std::uint32_t>(value);
  }

  [[nodiscard]] std::int64_t pixel(std::int64_t start, std::int64_t index) const {
    const std::int64_t bit = index * bits_;
    if (bits_ >= 8) return field(pixels_, start + bit / 8, bits_ / 8);
    return field(pixels_, start + bit / 8, 1) >> (8 - bits_ - bit % 8) & ((1 << bits_) - 1);
  }

  void read_rows() {
    const auto [height, width] = raster_.size;
    const std::int64_t stride = (width * bits_ + 31) / 32 * 4;
    require((height - 1) * stride + (width * bits_ + 7) / 8 <= std::ssize(pixels_));
    raster_.values.resize(height * width);
    for (std::int64_t row = 0; row < height; ++row) {
      for (std::int64_t column = 0; column < width; ++column)
        set(row, column, pixel(row * stride, column));
    }
  }

  void read_runs() {
    enum Escape : std::uint8_t { kEndOfRow, kEnd, kSkip };
    const auto [height, width] = raster_.size;
    // Two bytes make at most 255 pixels, unless they skip some; files skip few.
    constexpr std::int64_t kFreePixels = 1 << 22;
    require(height * width <= kFreePixels + 128 * std::ssize(pixels_));
    raster_.values.resize(height * width);
    for (std::int64_t at = 0, row = 0, column = 0; row < height;) {
      require(at + 2 <= std::ssize(pixels_));
      const std::int64_t run = field(pixels_, at, 1);
      const std::int64_t next = field(pixels_, at + 1, 1);
      at += 2;
      if (run > 0) {
        for (std::int64_t i = 0; i < run; ++i) set(row, column++, pixel(at - 1, i % (8 / bits_)));
      } else if (next == kEndOfRow || next == kEnd) {
        row = next == kEnd ? height : row + 1;
        column = 0;
      } else if (next == kSkip) {
        column += field(pixels_, at++, 1);
        row += field(pixels_, at++, 1);
      } else {
        for (std::int64_t i = 0; i < next; ++i) set(row, column++, pixel(at, i));
        at += (next * bits_ + 15) / 16 * 2;
      }
    }
  }

  void read_palette() {
    const std::int64_t start = kFileHeader + field(bytes_, kFileHeader, 4);
    const std::int64_t entry = is_os2(bytes_) ? 3 : 4;
    const std::int64_t stored = (field(bytes_, 10, 4) - start) / entry;
    for (std::int64_t i = 0; i < 1 << bits_; ++i) {
      raster_.palette.push_back(
          i < stored ? static_cast<std::uint32_t>(field(bytes_, start + i * entry, 3)) : 0);
    }
  }

  void unpack(const Masks& masks) {
    for (std::uint32_t& value : raster_.values) {
      const std::uint64_t packed = std::exchange(value, 0);
      for (const std::uint64_t mask : masks) {
        const int shift = std::countr_zero(mask);
        const std::uint64_t level =
            mask == 0 ? 0 : ((packed & mask) >> shift) * 255 / (mask >> shift);
        value = value << 8U | static_cast<std::uint32_t>(level);
      }
    }
  }

  std::string_view bytes_;
  std::string_view pixels_;
  std::int64_t bits_;
  std::int64_t coding_;
  bool top_first_;
  Raster raster_;
};

}  // namespace

Size bmp_size(std::string_view start) {
  return {std::abs(signed_height(start)), field(start, 18, is_os2(start) ? 2 : 4)};
}

Raster decode_bmp_raster(std::string_view bytes) { return Reader(bytes).read(); }

}  // namespace bitflock
