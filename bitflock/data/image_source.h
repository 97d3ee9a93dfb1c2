#pragma once

#include "bitflock/base/settings.h"
#include "bitflock/data/file_list.h"
#include "bitflock/data/header.h"

namespace bitflock {

/// Images that are read when they are needed. Threads may load at once.
class ImageSource {
 public:
  virtual ~ImageSource() = default;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  [[nodiscard]] virtual Image load(std::int64_t index) const = 0;
  /// May give a smaller image, down to `least`, where that is quicker.
  [[nodiscard]] virtual Image load_reduced(std::int64_t index, Size /*least*/) const {
    return load(index);
  }
  /// A part, at full resolution.
  [[nodiscard]] virtual Image load_window(std::int64_t index, Box window) const {
    return cropped(load(index), window);
  }
  [[nodiscard]] virtual ImageHeader header(std::int64_t index) const {
    return {load(index).size()};
  }
};

struct ReadingOptions {
  double white = 0;              // as in TiffFile
  std::int64_t cache_bytes = 0;  // for large images that can only be decoded whole

  static ReadingOptions of(const Settings& settings);
};

std::shared_ptr<const ImageSource> image_files(FileList paths, ReadingOptions options = {});

ImageHeader header_of_file(const std::string& path);

}  // namespace bitflock
