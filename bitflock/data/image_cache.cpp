#include "bitflock/data/image_cache.h"

#include <mutex>
#include <unordered_map>

namespace bitflock {
namespace {

class ImageCache : public ImageSource {
 public:
  ImageCache(std::shared_ptr<const ImageSource> source, std::function<Image(std::int64_t)> load,
             std::int64_t bytes)
      : source_(std::move(source)), load_(std::move(load)), room_(bytes) {}

  [[nodiscard]] std::int64_t size() const override { return source_->size(); }
  [[nodiscard]] ImageHeader header(std::int64_t index) const override {
    return source_->header(index);
  }
  [[nodiscard]] Image load_window(std::int64_t index, Box window) const override {
    return source_->load_window(index, window);
  }

  [[nodiscard]] Image load(std::int64_t index) const override {
    std::unique_lock lock(mutex_);
    const auto found = kept_.find(index);
    const Image* kept = found == kept_.end() ? nullptr : &found->second;
    lock.unlock();
    if (kept != nullptr) return *kept;  // entries never move or change

    Image image = load_(index);
    constexpr std::int64_t kEntryBytes = 128;
    const std::int64_t bytes = std::ssize(image.pixels) + kEntryBytes;
    lock.lock();
    if (bytes <= room_ && kept_.try_emplace(index, image).second) room_ -= bytes;
    return image;
  }

 private:
  std::shared_ptr<const ImageSource> source_;
  std::function<Image(std::int64_t)> load_;
  mutable std::mutex mutex_;
  mutable std::int64_t room_;
  mutable std::unordered_map<std::int64_t, Image> kept_;
};

}  // namespace

std::shared_ptr<const ImageSource> cached(std::shared_ptr<const ImageSource> source,
                                          std::function<Image(std::int64_t)> load,
                                          std::int64_t bytes) {
  return std::make_shared<ImageCache>(std::move(source), std::move(load), bytes);
}

}  // namespace bitflock
