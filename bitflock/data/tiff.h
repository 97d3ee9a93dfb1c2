#pragma once

#include <memory>

#include "bitflock/data/header.h"
#include "bitflock/data/image_formats.h"

struct tiff;

namespace bitflock {

/// The first image of a TIFF file, of which any part can be read alone. An InputError gives only
/// the reason.
class TiffFile {
 public:
  static bool starts_file(std::string_view first_bytes);

  /// Samples of over 8 bits are scaled so that `white` becomes 255. With 0, that is the highest
  /// value that the file allows for.
  TiffFile(const std::string& path, double white);
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  [[nodiscard]] ImageHeader header() const { return {orientation_.upright(size_), orientation_}; }
  /// Whether a part costs less than the whole, and is upright.
  [[nodiscard]] bool suits_windows() const;
  /// Of the pixels as they are stored.
  [[nodiscard]] Image read(Box window);
  [[nodiscard]] Image read_upright() { return orientation_.upright(read(size_.whole())); }
  /// The same, but a drawing on a transparent ground is `on_ground`.
  [[nodiscard]] Image read_as_shown();

  [[nodiscard]] bool is_deep() const { return channels_ > 0 && bits_ > 8; }
  /// Of a deep one, from a few strips or tiles.
  [[nodiscard]] DeepSamples some_samples();

 private:
  /// The bytes of a strip or tile, if the file can hold that and the window.
  [[nodiscard]] std::int64_t block_bytes(Box window) const;
  void read_block(std::int64_t top, std::int64_t left, Box window, Image& image);
  void convert(const std::uint8_t* from, std::int64_t step, std::uint8_t* to,
               std::int64_t count) const;
  /// For palettes, inks and samples of few bits.
  Image read_through_rgba(Box window);
  [[noreturn]] void fail() const;

  std::string problem_;
  std::unique_ptr<tiff, void (*)(tiff*)> file_;
  Size size_;
  Size block_;  // a tile or a strip
  Orientation orientation_;
  std::int64_t samples_ = 1;
  std::int64_t bits_ = 8;
  std::int64_t channels_ = 0;  // that we take; none if libtiff has to convert the pixels
  int format_ = 0;
  bool planar_ = false;
  bool has_alpha_ = false;
  double white_;
  std::vector<std::uint8_t> buffer_;
};

}  // namespace bitflock
