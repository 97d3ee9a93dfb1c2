// Both libraries report errors by longjmp. The functions that call setjmp therefore own no object
// with a destructor, and write their results through their arguments.

#include "bitflock/data/image_formats.h"

#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <span>

// These need <cstdio> first, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#include "bitflock/base/error.h"

// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
namespace bitflock {
namespace {

struct JpegReader {
  JpegReader() {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = fail;
    errors.emit_message = [](j_common_ptr common, int level) {
      // libjpeg would go on after these, and invent the pixels that are missing.
      const int code = common->err->msg_code;
      if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                        code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
        fail(common);
      }
    };
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info); }

  [[noreturn]] static void fail(j_common_ptr common) {
    auto* reader = static_cast<JpegReader*>(common->client_data);
    common->err->format_message(common, reader->problem.data());
    std::longjmp(reader->on_failure, 1);
  }

  bool read(std::string_view bytes, Size least, Image& image) {
    if (setjmp(on_failure) != 0) return false;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&info, TRUE);
    while (info.scale_denom < 8 && info.image_height / (2 * info.scale_denom) >= least.height &&
           info.image_width / (2 * info.scale_denom) >= least.width) {
      info.scale_denom *= 2;
    }
    // The limit is on the whole image, since a progressive file is held whole in any case.
    Image::require_within_limit(info.image_height, info.image_width);
    jpeg_calc_output_dimensions(&info);
    image = Image::blank(info.output_height, info.output_width, info.num_components);
    jpeg_start_decompress(&info);
    while (info.output_scanline < info.output_height) {
      JSAMPROW row = &image.pixels[info.output_scanline * image.width * image.channels];
      jpeg_read_scanlines(&info, &row, 1);
    }
    return true;
  }

  jpeg_decompress_struct info{};
  jpeg_error_mgr errors{};
  std::jmp_buf on_failure{};
  std::array<char, JMSG_LENGTH_MAX> problem{};
};

// JPEG files hold their inks inverted, as Adobe's programs write them.
Image cmyk_to_rgb(const Image& inks) {
  Image image = Image::blank(inks.height, inks.width, 3);
  for (std::int64_t i = 0; i < image.height * image.width; ++i) {
    for (std::int64_t c = 0; c < 3; ++c) {
      image.pixels[3 * i + c] =
          static_cast<std::uint8_t>((inks.pixels[4 * i + c] * inks.pixels[4 * i + 3] + 127) / 255);
    }
  }
  return image;
}

struct PngReader {
  explicit PngReader(std::string_view bytes)
      : unread(bytes),
        png(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                   [](png_structp, png_const_charp) {})),
        info(png_create_info_struct(png)) {
    if (info == nullptr) throw std::bad_alloc();
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  static void fail(png_structp png, png_const_charp message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->problem = message;
    png_longjmp(png, 1);
  }

  static void supply(png_structp png, png_bytep to, std::size_t size) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread;
    if (size > unread.size()) png_error(png, "the file is truncated");
    std::memcpy(to, unread.data(), size);
    unread.remove_prefix(size);
  }

  enum class Form : std::uint8_t { levels, samples, stored };

  // Except as levels, a 16-bit value takes two channels, the high byte first.
  bool read(Form form, Image& bytes) {
    if (setjmp(png_jmpbuf(png)) != 0) return false;
    png_set_read_fn(png, this, supply);
    png_read_info(png, info);
    png_set_packing(png);
    if (form != Form::stored) png_set_expand(png);
    if (form == Form::levels) png_set_scale_16(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    bytes = Image::blank(png_get_image_height(png, info), png_get_image_width(png, info),
                         png_get_channels(png, info) * png_get_bit_depth(png, info) / 8);
    for (std::int64_t row = 0; row < passes * bytes.height; ++row)
      png_read_row(png, bytes.at(row % bytes.height, 0), nullptr);
    return true;
  }

  Image read(Form form) {
    Image bytes;
    if (!read(form, bytes)) throw InputError("{}", problem);
    return bytes;
  }

  [[nodiscard]] std::int64_t channels() const { return png_get_channels(png, info); }
  [[nodiscard]] bool is_alpha(std::size_t sample) const {
    const std::size_t count = channels();
    return count % 2 == 0 && sample % count == count - 1;
  }

  std::string_view unread;
  std::string problem;
  png_structp png;
  png_infop info;
};

int wide_sample(const Image& bytes, std::size_t index) {
  return 256 * bytes.pixels[2 * index] + bytes.pixels[2 * index + 1];
}

// A mask may be drawn in one colour on a transparent ground. Then its alpha is the mask.
Image mask_among(const Image& stored) {
  const Image colours = without_alpha(stored);
  Image alpha = Image::blank(stored.height, stored.width, 1);
  for (std::size_t i = 0; i < alpha.pixels.size(); ++i)
    alpha.pixels[i] = stored.pixels[(i + 1) * stored.channels - 1];
  const auto is_even = [](const Image& image) {
    return std::equal(image.pixels.begin() + image.channels, image.pixels.end(),
                      image.pixels.begin());
  };
  return is_even(colours) && (!is_even(alpha) || alpha.pixels[0] == 0) ? alpha : colours;
}

struct JpegWriter {
  JpegWriter() {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = [](j_common_ptr common) {
      std::longjmp(static_cast<JpegWriter*>(common->client_data)->on_failure, 1);
    };
  }
  JpegWriter(const JpegWriter&) = delete;
  JpegWriter& operator=(const JpegWriter&) = delete;
  ~JpegWriter() {
    jpeg_destroy_compress(&info);
    std::free(bytes);  // NOLINT(*-no-malloc)
  }

  bool write(const Image& image, int quality) {
    if (setjmp(on_failure) != 0) return false;
    jpeg_create_compress(&info);
    jpeg_mem_dest(&info, &bytes, &size);
    info.image_height = static_cast<JDIMENSION>(image.height);
    info.image_width = static_cast<JDIMENSION>(image.width);
    info.input_components = static_cast<int>(image.channels);
    info.in_color_space = image.channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
    jpeg_set_defaults(&info);
    jpeg_set_quality(&info, quality, TRUE);
    jpeg_start_compress(&info, TRUE);
    while (info.next_scanline < info.image_height) {
      auto* row = const_cast<JSAMPROW>(image.at(info.next_scanline, 0));  // only read
      jpeg_write_scanlines(&info, &row, 1);
    }
    jpeg_finish_compress(&info);
    return true;
  }

  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  std::jmp_buf on_failure{};
  unsigned char* bytes = nullptr;
  unsigned long size = 0;  // NOLINT(google-runtime-int)
};

}  // namespace

Image decode_jpeg(std::string_view bytes, Size least) {
  JpegReader reader;
  Image image;
  if (!reader.read(bytes, least, image)) throw InputError("{}", reader.problem.data());
  if (image.channels == 4) return cmyk_to_rgb(image);
  if (image.channels != 1 && image.channels != 3)
    throw InputError("it has {} channels", image.channels);
  return image;
}

Image decode_png(std::string_view bytes, double white) {
  PngReader reader(bytes);
  Image stored = reader.read(white == 0 ? PngReader::Form::levels : PngReader::Form::samples);
  if (stored.channels == reader.channels()) return stored;
  Image image = Image::blank(stored.height, stored.width, reader.channels());
  for (std::size_t i = 0; i < image.pixels.size(); ++i)
    image.pixels[i] = level_of(wide_sample(stored, i), 255 / (reader.is_alpha(i) ? 65535 : white));
  return image;
}

DeepSamples some_png_samples(std::string_view bytes) {
  constexpr std::size_t kEnough = 1 << 18;
  PngReader reader(bytes);
  const Image stored = reader.read(PngReader::Form::samples);
  DeepSamples samples{.highest = UINT16_MAX, .white = UINT16_MAX};
  const std::size_t count = stored.pixels.size() / 2;
  // The step takes each channel in turn.
  for (std::size_t i = 0; i < count; i += 1 + count / kEnough * reader.channels()) {
    if (!reader.is_alpha(i)) samples.values.push_back(static_cast<float>(wide_sample(stored, i)));
  }
  png_color_8p significant = nullptr;
  if (png_get_sBIT(reader.png, reader.info, &significant) == 0) return samples;
  const int bits = reader.channels() < 3 ? significant->gray : significant->green;
  if (bits < 16) samples.stated = (1 << bits) - 1;
  return samples;
}

Raster decode_png_raster(std::string_view bytes) {
  PngReader reader(bytes);
  Image stored = reader.read(PngReader::Form::stored);
  const std::int64_t depth = stored.channels / reader.channels();
  if (depth == 1 && stored.channels % 2 == 0) stored = mask_among(stored);
  Raster raster{stored.size(), std::vector<std::uint32_t>(stored.height * stored.width),
                stored.channels / depth >= 3};
  const std::uint8_t* pixel = stored.pixels.data();
  for (std::uint32_t& value : raster.values) {
    // Of 16-bit colours, the high bytes.
    for (std::int64_t i = 0; i < (raster.is_colour ? 3 : depth); ++i)
      value = value << 8U | pixel[raster.is_colour ? i * depth : i];
    pixel += stored.channels;
  }
  png_colorp colours = nullptr;
  int count = 0;
  if (!raster.is_colour) png_get_PLTE(reader.png, reader.info, &colours, &count);
  for (const png_color& colour : std::span(colours, count))
    raster.palette.push_back(colour.red << 16U | colour.green << 8U | colour.blue);
  return raster;
}

std::string encode_png(Size size, std::int64_t channels, int bits, const std::uint8_t* pixels) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(size.width),
                  .height = static_cast<png_uint_32>(size.height),
                  .format = (channels == 3 ? PNG_FORMAT_FLAG_COLOR : 0) |
                            (bits == 16 ? PNG_FORMAT_FLAG_LINEAR : 0)};
  png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(length, 0);
  if (png_image_write_to_memory(&image, bytes.data(), &length, 0, pixels, 0, nullptr) == 0)
    throw RunError("cannot encode a picture of {} x {} pixels", size.width, size.height);
  return bytes.substr(0, length);
}

std::string encode_jpeg(const Image& image, int quality) {
  JpegWriter writer;
  if (!writer.write(image, quality))
    throw RunError("cannot encode a picture of {} x {} pixels", image.width, image.height);
  return {reinterpret_cast<const char*>(writer.bytes), writer.size};
}

}  // namespace bitflock
// NOLINTEND(modernize-avoid-setjmp-longjmp)
