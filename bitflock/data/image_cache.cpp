#include "bitflock/data/image_cache.h"

#include <mutex>
#include <unordered_map>

namespace bitflock {
namespace {

class ImageCache : public ImageSource {
 public:
  ImageCache(std::shared_ptr<const ImageSource> source, Size least, std::int64_t bytes)
      : source_(std::move(source)), least_(least), room_(bytes) {}

  [[nodiscard]] std::int64_t size() const override { return source_->size(); }

  [[nodiscard]] Image load(std::int64_t index) const override {
    std::unique_lock lock(mutex_);
    const auto found = kept_.find(index);
    const Image* kept = found == kept_.end() ? nullptr : &found->second;
    lock.unlock();
    if (kept != nullptr) return *kept;  // entries never move or change

    Image image = source_->load_reduced(index, least_);
    constexpr std::int64_t kEntryBytes = 128;
    const std::int64_t bytes = std::ssize(image.pixels) + kEntryBytes;
    lock.lock();
    if (bytes <= room_ && kept_.try_emplace(index, image).second) room_ -= bytes;
    return image;
  }

 private:
  std::shared_ptr<const ImageSource> source_;
  Size least_;
  mutable std::mutex mutex_;
  mutable std::int64_t room_;
  mutable std::unordered_map<std::int64_t, Image> kept_;
};

}  // namespace

std::shared_ptr<const ImageSource> reduced_and_cached(std::shared_ptr<const ImageSource> source,
                                                      Size least, std::int64_t bytes) {
  return std::make_shared<ImageCache>(std::move(source), least, bytes);
}

}  // namespace bitflock
