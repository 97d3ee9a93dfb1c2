#include "bitflock/data/header.h"

#include "bitflock/base/error.h"
#include "bitflock/data/image_formats.h"

namespace bitflock {
namespace {

constexpr std::uint64_t kLongestExif = 1U << 16U;

std::int64_t big_endian_at(std::string_view bytes, std::size_t at, std::size_t size) {
  return number_at(bytes, at, size, true);
}

// Damaged EXIF data is common, and viewers show such an image as it is stored.
Orientation orientation_in(std::string_view exif) {
  constexpr std::int64_t kTag = 0x112;
  constexpr std::int64_t kEntryBytes = 12;
  const auto number = [&](std::int64_t at, std::size_t size) {
    return number_at(exif, at, size, exif.starts_with("MM"));
  };
  const std::int64_t directory = number(4, 4);
  for (std::int64_t entry = 0; entry < number(directory, 2); ++entry) {
    const std::int64_t at = directory + 2 + entry * kEntryBytes;
    const std::int64_t value = number(at + 8, number(at + 2, 2) == 4 ? 4 : 2);
    if (number(at, 2) == kTag && value >= 1 && value <= 8) return {static_cast<int>(value)};
  }
  return {};
}

ImageHeader jpeg_header(const ReadBytes& read) {
  ImageHeader header{.is_jpeg = true};
  for (std::uint64_t at = 2;;) {
    const std::string segment = read(at, 10);
    if (segment.size() < 10) throw InputError("the file is truncated");
    const std::int64_t marker = big_endian_at(segment, 1, 1);
    if (segment[0] != '\xff' || marker == 0xff || marker == 0) {  // filling between segments
      ++at;
      continue;
    }
    if (marker >= 0xc0 && marker <= 0xcf && marker != 0xc4 && marker != 0xc8 && marker != 0xcc) {
      header.size = {big_endian_at(segment, 5, 2), big_endian_at(segment, 7, 2)};
      return header;
    }
    const std::int64_t length = big_endian_at(segment, 2, 2);
    if (marker == 0xe1 && segment.substr(4, 4) == "Exif")
      header.orientation = orientation_in(read(at + 10, length));
    at += 2 + length;
  }
}

ImageHeader png_header(const ReadBytes& read) {
  const std::string start = read(16, 8);
  ImageHeader header{.size = {big_endian_at(start, 4, 4), big_endian_at(start, 0, 4)}};
  for (std::uint64_t at = 8;;) {
    const std::string chunk = read(at, 8);
    if (chunk.size() < 8) throw InputError("the file is truncated");
    if (chunk.ends_with("IDAT")) return header;
    const std::uint64_t length = big_endian_at(chunk, 0, 4);
    if (chunk.ends_with("eXIf"))
      header.orientation = orientation_in(read(at + 8, std::min(length, kLongestExif)));
    at += length + 12;
  }
}

ImageHeader webp_header(const ReadBytes& read) {
  const std::string start = read(0, 64);
  ImageHeader header{.size = webp_size(start)};
  constexpr std::int64_t kHasExif = 8;
  if (start.substr(12, 4) != "VP8X" || (big_endian_at(start, 20, 1) & kHasExif) == 0) return header;
  for (std::uint64_t at = 12;;) {
    const std::string chunk = read(at, 14);
    if (chunk.size() < 14) return header;
    const std::uint64_t length = number_at(chunk, 4, 4, false);
    if (chunk.starts_with("EXIF")) {
      // Some programs keep the mark that it has in a JPEG file.
      const std::uint64_t from = at + (chunk.substr(8, 4) == "Exif" ? 14 : 8);
      header.orientation = orientation_in(read(from, std::min(length, kLongestExif)));
    }
    at += 8 + length + length % 2;
  }
}

ImageHeader stored_header(const ReadBytes& read) {
  const std::string start = read(0, 26);
  if (start.empty()) throw InputError("the file is empty");
  switch (format_of(start)) {
    case ImageFormat::jpeg:
      return jpeg_header(read);
    case ImageFormat::png:
      return png_header(read);
    case ImageFormat::webp:
      return webp_header(read);
    case ImageFormat::bmp:
      return {bmp_size(start)};
    case ImageFormat::gif:
      throw InputError("it is a GIF file, which must be converted to PNG");
    case ImageFormat::heif:
      throw InputError("it is a HEIC or AVIF file, which must be converted to JPEG or PNG");
    default:
      throw InputError("it is no JPEG, PNG, WebP, BMP or TIFF file");
  }
}

}  // namespace

std::int64_t number_at(std::string_view bytes, std::size_t at, std::size_t size, bool big_endian) {
  if (at + size > bytes.size()) return 0;
  std::int64_t number = 0;
  for (std::size_t i = 0; i < size; ++i)
    number = number * 256 + static_cast<unsigned char>(bytes[at + (big_endian ? i : size - 1 - i)]);
  return number;
}

Rect Orientation::upright(Rect box, Size stored) const {
  if (transposes()) box = {box.top, box.left, box.bottom, box.right};
  const Rect whole = Rect::of(upright(stored));
  if (number % 4 >= 2) box = {whole.right - box.right, box.top, whole.right - box.left, box.bottom};
  if ((number - 1) % 4 >= 2)
    box = {box.left, whole.bottom - box.bottom, box.right, whole.bottom - box.top};
  return box;
}

Image Orientation::upright(Image stored) const {
  if (number == 1) return stored;
  const Size size = upright(stored.size());
  Image image = Image::blank(size.height, size.width, stored.channels);
  for (std::int64_t row = 0; row < size.height; ++row) {
    for (std::int64_t column = 0; column < size.width; ++column) {
      const std::int64_t x = number % 4 >= 2 ? size.width - 1 - column : column;
      const std::int64_t y = (number - 1) % 4 >= 2 ? size.height - 1 - row : row;
      std::copy_n(transposes() ? stored.at(x, y) : stored.at(y, x), stored.channels,
                  image.at(row, column));
    }
  }
  return image;
}

ImageHeader read_header(const ReadBytes& read) {
  ImageHeader header = stored_header(read);
  Image::require_within_limit(header.size.height, header.size.width);
  header.size = header.orientation.upright(header.size);
  return header;
}

}  // namespace bitflock
