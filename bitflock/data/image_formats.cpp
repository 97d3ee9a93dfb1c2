// Which files are images, and which decoder each needs.

#include "bitflock/data/image_formats.h"

#include "bitflock/base/error.h"
#include "bitflock/base/files.h"
#include "bitflock/base/text.h"
#include "bitflock/data/tiff.h"

namespace bitflock {
namespace {

Image picture_of(const Raster& raster) {
  const auto is_gray = [](std::uint32_t colour) { return colour == (colour & 255U) * 0x010101; };
  const bool gray = !raster.is_colour && std::ranges::all_of(raster.palette, is_gray);
  Image image = Image::blank(raster.size.height, raster.size.width, gray ? 1 : 3);
  std::uint8_t* level = image.pixels.data();
  for (const std::uint32_t value : raster.values) {
    const std::uint32_t colour = raster.is_colour ? value : raster.palette[value];
    for (std::int64_t channel = image.channels - 1; channel >= 0; --channel)
      *level++ = static_cast<std::uint8_t>(colour >> (8 * channel));
  }
  return image;
}

Image decode_as_stored(std::string_view bytes, Size least, double white) {
  const ImageFormat format = format_of(bytes);
  if (format == ImageFormat::jpeg) return decode_jpeg(bytes, least);
  if (format != ImageFormat::png && format != ImageFormat::webp)
    return picture_of(decode_bmp_raster(bytes));
  Image image = format == ImageFormat::png ? decode_png(bytes, white) : decode_webp(bytes);
  if (image.channels % 2 == 0) return on_ground(image);
  return image;
}

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> extensions) {
  const std::string lowered = lower_case(name);
  return std::ranges::any_of(extensions, [&](auto ending) { return lowered.ends_with(ending); });
}

}  // namespace

ImageFormat format_of(std::string_view first_bytes) {
  const auto has = [&](std::size_t at, std::string_view mark) {
    return at <= first_bytes.size() && first_bytes.substr(at).starts_with(mark);
  };
  if (has(0, "\xff\xd8")) return ImageFormat::jpeg;
  if (has(0, "\x89PNG")) return ImageFormat::png;
  if (TiffFile::starts_file(first_bytes)) return ImageFormat::tiff;
  if (has(0, "RIFF") && has(8, "WEBP")) return ImageFormat::webp;
  // The high byte of the header's length tells it from a text that begins so.
  if (has(0, "BM") && has(15, {"\0", 1})) return ImageFormat::bmp;
  if (has(0, "GIF8")) return ImageFormat::gif;
  return has(4, "ftyphei") || has(4, "ftypmif1") || has(4, "ftypavif") ? ImageFormat::heif
                                                                       : ImageFormat::unknown;
}

Image decode_image(std::string_view bytes, const std::string& name, Size least) {
  return decode_image(bytes, name, least, 0);
}

Image decode_image(std::string_view bytes, const std::string& name, Size least, double white) {
  try {
    const ImageHeader header = read_header([&](std::uint64_t offset, std::uint64_t count) {
      return std::string(bytes.substr(std::min(offset, bytes.size()), count));
    });
    return header.orientation.upright(
        decode_as_stored(bytes, header.orientation.upright(least), white));
  } catch (const InputError& error) {
    refuse_image(name, error.what());
  }
}

bool has_image_extension(std::string_view file_name) {
  return ends_with_any(
      file_name, {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"});
}

bool is_image_file(std::string_view path) {
  if (has_image_extension(path)) return true;
  if (fs::path(path).has_extension() && !ends_with_any(path, {".gif", ".heic", ".heif", ".avif"}))
    return false;
  try {
    // One that we cannot decode counts too: an error is better than leaving it out unseen.
    return format_of(read_file_part(path, "image", 0, 16)) != ImageFormat::unknown;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace bitflock
