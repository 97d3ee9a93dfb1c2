#include "bitflock/data/image_source.h"

#include <future>
#include <list>
#include <mutex>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/files.h"
#include "bitflock/data/tiff.h"

namespace bitflock {
namespace {

// Reads a file's start once, since headers lie there as a rule.
class FileStart {
 public:
  explicit FileStart(const std::string& path, std::uint64_t length = 4096)
      : path_(path),
        size_(size_of_file(path, "image")),
        start_(read_file_part(path, "image", 0, std::min(size_, length))) {}

  [[nodiscard]] bool is_tiff() const { return TiffFile::starts_file(start_); }
  [[nodiscard]] std::string whole() const {
    return size_ == start_.size() ? start_ : read_file(path_, "image");
  }

  std::string operator()(std::uint64_t offset, std::uint64_t count) const {
    if (offset >= size_) return "";
    count = std::min(count, size_ - offset);
    return offset + count <= start_.size() ? start_.substr(offset, count)
                                           : read_file_part(path_, "image", offset, count);
  }

 private:
  std::string path_;
  std::uint64_t size_;
  std::string start_;
};

template <class Work>
auto naming_image(const std::string& path, Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    refuse_image(path, error.what());
  }
}

class ImageFiles : public ImageSource {
 public:
  ImageFiles(FileList paths, ReadingOptions options)
      : paths_(std::move(paths)), options_(options) {}

  [[nodiscard]] std::int64_t size() const override { return std::ssize(paths_); }
  [[nodiscard]] ImageHeader header(std::int64_t index) const override {
    return header_of_file(paths_[index]);
  }
  [[nodiscard]] Image load(std::int64_t index) const override { return load_reduced(index, {}); }

  [[nodiscard]] Image load_reduced(std::int64_t index, Size least) const override {
    const std::string path = paths_[index];
    const UsingFile use("reading", path);
    constexpr std::uint64_t kReadAtOnce = 1 << 24;
    const FileStart file(path, kReadAtOnce);
    if (!file.is_tiff()) return decode_image(file.whole(), path, least, options_.white);
    return naming_image(path, [&] { return TiffFile(path, options_.white).read_as_shown(); });
  }

  [[nodiscard]] Image load_window(std::int64_t index, Box window) const override {
    const std::string path = paths_[index];
    const UsingFile use("reading", path);
    if (FileStart(path).is_tiff()) {
      Image part = naming_image(path, [&] {
        TiffFile file(path, options_.white);
        return file.suits_windows() ? file.read(window) : Image{};
      });
      if (!part.pixels.empty()) return part;
    }
    return cropped(recent(index).get(), window);
  }

 private:
  struct Recent {
    std::int64_t index;
    std::int64_t bytes;
    std::shared_future<Image> image;  // decoded by the first thread that asks
  };

  // The latest two stay in any case, since tiles are read in a row.
  std::shared_future<Image> recent(std::int64_t index) const {
    const Size size = header(index).size;
    const std::scoped_lock lock(mutex_);
    if (const auto found = std::ranges::find(recent_, index, &Recent::index);
        found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
      return found->image;
    }
    recent_.push_front({index, 3 * size.height * size.width,
                        std::async(std::launch::deferred, [this, index] { return load(index); })});
    recent_bytes_ += recent_.front().bytes;
    for (; recent_.size() > 2 && recent_bytes_ > options_.cache_bytes; recent_.pop_back())
      recent_bytes_ -= recent_.back().bytes;
    return recent_.front().image;
  }

  FileList paths_;
  ReadingOptions options_;
  mutable std::mutex mutex_;
  mutable std::list<Recent> recent_;
  mutable std::int64_t recent_bytes_ = 0;
};

}  // namespace

ReadingOptions ReadingOptions::of(const Settings& settings) {
  return {settings.has("data.white") ? settings.real("data.white") : 0,
          settings.integer("data.cache") << 20U};
}

std::shared_ptr<const ImageSource> image_files(FileList paths, ReadingOptions options) {
  return std::make_shared<ImageFiles>(std::move(paths), options);
}

ImageHeader header_of_file(const std::string& path) {
  const UsingFile use("reading", path);
  const FileStart file(path);
  return naming_image(
      path, [&] { return file.is_tiff() ? TiffFile(path, 0).header() : read_header(file); });
}

}  // namespace bitflock
