#include "bitflock/data/samples.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "bitflock/base/activity.h"
#include "bitflock/base/files.h"
#include "bitflock/data/image_cache.h"
#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

class ImageFiles : public ImageSource {
 public:
  explicit ImageFiles(FileList paths) : paths_(std::move(paths)) {}
  [[nodiscard]] std::int64_t size() const override { return std::ssize(paths_); }
  [[nodiscard]] Image load(std::int64_t index) const override { return load_reduced(index, {}); }
  [[nodiscard]] Image load_reduced(std::int64_t index, Size least) const override {
    const std::string path = paths_[index];
    const UsingFile use("reading", path);
    return decode_image(read_file(path, "image"), path, least);
  }

 private:
  FileList paths_;
};

}  // namespace

std::shared_ptr<const ImageSource> image_files(FileList paths) {
  return std::make_shared<ImageFiles>(std::move(paths));
}

Samples::Samples(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> labels)
    : source_(std::move(source)), indices_(source_->size()), labels_(std::move(labels)) {
  std::iota(indices_.begin(), indices_.end(), 0);
}

Samples::Samples(std::shared_ptr<const ArraySamples> arrays, std::vector<std::int64_t> labels)
    : arrays_(std::move(arrays)), indices_(arrays_->size()), labels_(std::move(labels)) {
  std::iota(indices_.begin(), indices_.end(), 0);
}

std::pair<Samples, Samples> Samples::draw(std::int64_t count, Key key) const {
  std::vector<bool> drawn(indices_.size());
  for (std::int64_t i = 0; i < std::min(count, size()); ++i) drawn[permuted(key, size(), i)] = true;
  std::pair<Samples, Samples> parts;
  parts.first.source_ = parts.second.source_ = source_;
  parts.first.arrays_ = parts.second.arrays_ = arrays_;
  for (std::int64_t i = 0; i < size(); ++i) {
    Samples& part = drawn[i] ? parts.first : parts.second;
    part.indices_.push_back(indices_[i]);
    if (labelled()) part.labels_.push_back(labels_[i]);
  }
  return parts;
}

Samples Samples::quickened(const Preprocessing& how, std::int64_t cache_bytes) const {
  Samples quick = *this;
  if (source_) quick.source_ = reduced_and_cached(source_, how.resized(), cache_bytes);
  return quick;
}

std::pair<Samples, Samples> hold_out(const Samples& samples) {
  constexpr std::int64_t kMost = 5000;
  const std::int64_t count =
      samples.size() < 2 ? 0 : std::clamp<std::int64_t>(samples.size() / 10, 1, kMost);
  return samples.draw(count, Key(0).with(Purpose::holdout));
}

Slice Slice::to(at::Device device) const {
  Slice moved = *this;
  if (device.is_cpu()) return moved;
  if (labels.defined()) moved.labels = this_gpu()->prefetch(labels);
  for (auto* tensors : {&moved.inputs, &moved.targets}) {
    for (at::Tensor& tensor : *tensors) tensor = this_gpu()->prefetch(tensor);
  }
  return moved;
}

std::int64_t Slicing::count() const {
  const bool lone_remainder = images > slice_size && images % slice_size == 1;
  return (images + slice_size - 1) / slice_size - (lone_remainder ? 1 : 0);
}

at::Tensor blank_input(const Preprocessing& how, std::int64_t count) {
  const at::Tensor pixels =
      at::zeros({count, how.height, how.width, how.channel_count()}, at::kFloat);
  return how.model_takes_nhwc ? pixels : pixels.permute({0, 3, 1, 2});
}

Slice load_slice(const Samples& samples, const std::vector<Pick>& picks, const Preprocessing& how,
                 Augmentation augmentation) {
  Slice slice;
  Ints labels;
  Ints places;
  for (const Pick& pick : picks) {
    if (samples.labelled()) labels.push_back(samples.label(pick.index));
    places.push_back(samples.place_in_source(pick.index));
  }
  if (samples.labelled()) slice.labels = int_tensor(labels);
  if (samples.arrays() != nullptr) {
    slice.inputs = samples.arrays()->load(places);
    return slice;
  }
  auto* pixels = slice.inputs.emplace_back(blank_input(how, std::ssize(picks))).data_ptr<float>();
  const std::size_t image_size = how.height * how.width * how.channel_count();
  for (std::size_t i = 0; i < picks.size(); ++i)
    preprocess(samples.image(picks[i].index), how, augmentation, picks[i].key,
               {pixels + i * image_size, image_size});
  return slice;
}

Slice PlainSlices::load(std::int64_t slice) const {
  const Slicing slicing{samples.size(), slice_size};
  std::vector<Pick> picks;
  for (std::int64_t index = slicing.begin(slice); index < slicing.end(slice); ++index)
    picks.push_back({index, Key(0)});
  return load_slice(samples, picks, how, {});
}

}  // namespace bitflock
