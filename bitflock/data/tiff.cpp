#include "bitflock/data/tiff.h"

#include <tiffio.h>

#include <array>
#include <cmath>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr tmsize_t kLargestBlockBytes = tmsize_t{1} << 31U;
constexpr std::int64_t kLongestSide = 1 << 20;

// A small image may lie in one tile of a usual size.
constexpr std::int64_t kLargestSpareTile = 1 << 24;

// Whether the file is long enough for so many bytes of samples, as far as its compression tells.
bool could_hold(TIFF* file, std::int64_t bytes) {
  constexpr std::int64_t kBestRatio = 4096;  // LZW's, which is the highest, on subsampled colours
  std::uint16_t compression = COMPRESSION_NONE;
  TIFFGetField(file, TIFFTAG_COMPRESSION, &compression);
  constexpr std::array kBounded = {COMPRESSION_NONE, COMPRESSION_LZW, COMPRESSION_PACKBITS,
                                   COMPRESSION_DEFLATE, COMPRESSION_ADOBE_DEFLATE};
  return std::ranges::count(kBounded, compression) == 0 ||
         std::cmp_less_equal(bytes / kBestRatio, TIFFGetSizeProc(file)(TIFFClientdata(file)));
}

int keep_message(TIFF* /*file*/, void* problem, const char* /*module*/, const char* format,
                 va_list values) {
  std::array<char, 256> text{};
  static_cast<void>(std::vsnprintf(text.data(), text.size(), format, values));
  if (auto* kept = static_cast<std::string*>(problem); kept != nullptr && kept->empty())
    *kept = text.data();
  return 1;
}

TIFF* open_tiff(const std::string& path, std::string& problem) {
  const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                             TIFFOpenOptionsFree);
  TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kLargestBlockBytes);
  TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep_message, &problem);
  // Every GeoTIFF tag would draw a warning.
  TIFFOpenOptionsSetWarningHandlerExtR(options.get(), keep_message, nullptr);
  // Not mapped into memory, and with the places of its blocks read on demand.
  return TIFFOpenExt(path.c_str(), "rmO", options.get());
}

template <class T>
T field(TIFF* file, std::uint32_t tag, T fallback = 0) {
  TIFFGetField(file, tag, &fallback);
  return fallback;
}

template <class T>
double sample_at(const std::uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace

bool TiffFile::starts_file(std::string_view first_bytes) {
  using namespace std::string_view_literals;
  return std::ranges::any_of(std::array{"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv},
                             [&](std::string_view mark) { return first_bytes.starts_with(mark); });
}

TiffFile::TiffFile(const std::string& path, double white)
    : file_(open_tiff(path, problem_), TIFFClose), white_(white) {
  if (!file_) fail();
  TIFF* file = file_.get();
  const auto narrow = [&](std::uint32_t tag, std::uint16_t fallback) {
    return field(file, tag, fallback);
  };
  const auto wide = [&](std::uint32_t tag) { return field(file, tag, UINT32_MAX); };
  size_ = {wide(TIFFTAG_IMAGELENGTH), wide(TIFFTAG_IMAGEWIDTH)};
  if (size_.longest() > kLongestSide)
    throw InputError("a side of {} pixels is over the limit of {}", size_.longest(), kLongestSide);
  block_ =
      TIFFIsTiled(file) != 0
          ? Size{wide(TIFFTAG_TILELENGTH), wide(TIFFTAG_TILEWIDTH)}
          : Size{std::min<std::int64_t>(wide(TIFFTAG_ROWSPERSTRIP), size_.height), size_.width};
  if (size_.height == 0 || size_.width == 0 || block_.height == 0 || block_.width == 0)
    throw InputError("it has no pixels");
  if (block_.longest() > kLongestSide ||
      block_.height * block_.width > std::max(kLargestSpareTile, 4 * size_.height * size_.width))
    throw InputError("its tiles of {} x {} pixels are far larger than the image", block_.width,
                     block_.height);
  orientation_.number = std::clamp<int>(narrow(TIFFTAG_ORIENTATION, 1), 1, 8);
  samples_ = narrow(TIFFTAG_SAMPLESPERPIXEL, 1);
  bits_ = narrow(TIFFTAG_BITSPERSAMPLE, 1);
  format_ = narrow(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT);
  planar_ = narrow(TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG) == PLANARCONFIG_SEPARATE;

  int colours = narrow(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
  if (colours == PHOTOMETRIC_YCBCR && narrow(TIFFTAG_COMPRESSION, 0) == COMPRESSION_JPEG &&
      !planar_) {
    TIFFSetField(file, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB);
    colours = PHOTOMETRIC_RGB;
  }
  const bool is_float = format_ == SAMPLEFORMAT_IEEEFP;
  // The bands of a multispectral image are stored as a gray one with extra samples.
  if ((colours == PHOTOMETRIC_RGB || colours == PHOTOMETRIC_MINISBLACK) &&
      (is_float ? bits_ == 32 : bits_ == 8 || bits_ == 16))
    channels_ = samples_ >= 3 ? 3 : 1;
  std::uint16_t extras = 0;
  const std::uint16_t* kinds = nullptr;
  has_alpha_ = bits_ == 8 && channels_ > 0 && samples_ == channels_ + 1 &&
               TIFFGetField(file, TIFFTAG_EXTRASAMPLES, &extras, &kinds) != 0 && extras == 1 &&
               *kinds != EXTRASAMPLE_UNSPECIFIED;
  if (white_ == 0)
    white_ = is_float ? 1
                      : narrow(TIFFTAG_MAXSAMPLEVALUE,
                               format_ == SAMPLEFORMAT_INT ? INT16_MAX : UINT16_MAX);
}

bool TiffFile::suits_windows() const {
  const bool whole_fits = size_.height * size_.width <= kMaxImagePixels;
  return orientation_.number == 1 && (block_.height * 4 <= size_.height || !whole_fits);
}

void TiffFile::fail() const {
  throw InputError("{}", problem_.empty() ? "the file is damaged" : problem_);
}

std::int64_t TiffFile::block_bytes(Box window) const {
  const tmsize_t bytes =
      TIFFIsTiled(file_.get()) != 0 ? TIFFTileSize(file_.get()) : TIFFStripSize(file_.get());
  if (bytes <= 0 || bytes > kLargestBlockBytes)
    throw InputError("its strips or tiles are over the limit of 2 GiB each");
  const std::int64_t wanted = window.height * window.width * samples_ * bits_ / 8;
  if (!could_hold(file_.get(), std::max<std::int64_t>(bytes, wanted)))
    throw InputError("the file is too short for its {} x {} pixels", size_.width, size_.height);
  return bytes;
}

Image TiffFile::read_as_shown() {
  if (!has_alpha_) return read_upright();
  ++channels_;
  const Image image = read_upright();
  --channels_;
  // An infrared band is often marked as alpha too, but is neither clear nor opaque in most places.
  std::int64_t extremes = 0;
  for (std::int64_t i = channels_; i < std::ssize(image.pixels); i += image.channels)
    extremes += image.pixels[i] == 0 || image.pixels[i] == 255 ? 1 : 0;
  Image colours = without_alpha(image);
  const bool is_even =
      std::equal(colours.pixels.begin() + channels_, colours.pixels.end(), colours.pixels.begin());
  if (is_even || 5 * extremes >= 4 * image.height * image.width) return on_ground(image);
  return colours;
}

DeepSamples TiffFile::some_samples() {
  constexpr std::uint64_t kBlocks = 64;
  constexpr std::int64_t kPixelsOfEach = 1 << 14;
  const bool is_float = bits_ == 32;
  const bool is_signed = format_ == SAMPLEFORMAT_INT;
  const double highest = is_signed ? INT16_MAX : UINT16_MAX;
  DeepSamples samples{.highest = is_float ? 1 : highest, .white = white_};
  if (white_ < samples.highest) samples.stated = white_;
  auto* sample = is_signed ? sample_at<std::int16_t> : sample_at<std::uint16_t>;
  if (is_float) sample = sample_at<float>;
  TIFF* file = file_.get();
  const bool tiled = TIFFIsTiled(file) != 0;
  buffer_.resize(block_bytes({}));
  // The planes of the colours come first.
  const std::uint64_t stored = tiled ? TIFFNumberOfTiles(file) : TIFFNumberOfStrips(file);
  const std::uint64_t blocks = planar_ ? stored / samples_ * channels_ : stored;
  const std::int64_t step = bits_ / 8 * (planar_ ? 1 : samples_);
  for (std::uint64_t i = 0, count = std::min(kBlocks, blocks); i < count; ++i) {
    const auto block = static_cast<std::uint32_t>(i * blocks / count);
    const tmsize_t got =
        (tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip)(file, block, buffer_.data(), -1);
    if (got < 0) fail();
    for (std::int64_t pixel = 0; pixel < got / step; pixel += 1 + got / step / kPixelsOfEach) {
      for (std::int64_t channel = 0; channel < (planar_ ? 1 : channels_); ++channel)
        samples.values.push_back(
            static_cast<float>(sample(&buffer_[pixel * step + channel * bits_ / 8])));
    }
  }
  return samples;
}

Image TiffFile::read(Box window) {
  Image::require_within_limit(window.height, window.width);
  const std::int64_t bytes = block_bytes(window);
  if (channels_ == 0) return read_through_rgba(window);
  Image image = Image::blank(window.height, window.width, channels_);
  buffer_.resize(bytes);
  for (std::int64_t top = window.top / block_.height * block_.height;
       top < window.top + window.height; top += block_.height) {
    for (std::int64_t left = window.left / block_.width * block_.width;
         left < window.left + window.width; left += block_.width)
      read_block(top, left, window, image);
  }
  return image;
}

void TiffFile::read_block(std::int64_t top, std::int64_t left, Box window, Image& image) {
  TIFF* file = file_.get();
  const std::int64_t sample_bytes = bits_ / 8;
  const std::int64_t step = sample_bytes * (planar_ ? 1 : samples_);
  const std::int64_t end = std::min(top + block_.height, window.top + window.height);
  const std::int64_t first = std::max(left, window.left);
  const std::int64_t count = std::min(left + block_.width, window.left + window.width) - first;
  for (std::int64_t channel = 0; channel < channels_; ++channel) {
    if (planar_ || channel == 0) {
      const auto [x, y] =
          std::array{static_cast<std::uint32_t>(left), static_cast<std::uint32_t>(top)};
      const auto plane = static_cast<std::uint16_t>(channel);
      const tmsize_t got =
          TIFFIsTiled(file) != 0
              ? TIFFReadTile(file, buffer_.data(), x, y, 0, plane)
              : TIFFReadEncodedStrip(file, TIFFComputeStrip(file, y, plane), buffer_.data(), -1);
      if (got < (end - top) * block_.width * step) fail();
    }
    for (std::int64_t row = std::max(top, window.top); row < end; ++row) {
      const std::int64_t at = ((row - top) * block_.width + first - left) * step;
      convert(&buffer_[at + (planar_ ? 0 : channel * sample_bytes)], step,
              image.at(row - window.top, first - window.left) + channel, count);
    }
  }
}

void TiffFile::convert(const std::uint8_t* from, std::int64_t step, std::uint8_t* to,
                       std::int64_t count) const {
  const std::int64_t channels = channels_;
  const auto scale_all = [&, gain = 255 / white_](auto sample) {
    for (std::int64_t i = 0; i < count; ++i)
      to[i * channels] = level_of(sample(from + i * step), gain);
  };
  if (bits_ == 8) {
    for (std::int64_t i = 0; i < count; ++i) to[i * channels] = from[i * step];
  } else if (bits_ == 32) {
    scale_all(sample_at<float>);
  } else if (format_ == SAMPLEFORMAT_INT) {
    scale_all(sample_at<std::int16_t>);
  } else {
    scale_all(sample_at<std::uint16_t>);
  }
}

Image TiffFile::read_through_rgba(Box window) {
  // Whole rows, since libtiff cannot start within a byte of narrow samples.
  Image rows = Image::blank(window.height, size_.width, 3);
  std::vector<std::uint32_t> packed(rows.height * rows.width);
  std::array<char, 1024> refusal{};
  TIFFRGBAImage reader{};
  if (TIFFRGBAImageBegin(&reader, file_.get(), 1, refusal.data()) == 0)
    throw InputError("{}", refusal.data());
  reader.req_orientation = reader.orientation;
  reader.row_offset = static_cast<int>(window.top);
  const int done = TIFFRGBAImageGet(&reader, packed.data(), static_cast<std::uint32_t>(rows.width),
                                    static_cast<std::uint32_t>(rows.height));
  TIFFRGBAImageEnd(&reader);
  if (done == 0) fail();
  for (std::size_t i = 0; i < rows.pixels.size(); ++i)
    rows.pixels[i] = static_cast<std::uint8_t>(packed[i / 3] >> (8 * (i % 3)));
  return cropped(rows, {0, window.left, window.height, window.width});
}

}  // namespace bitflock
