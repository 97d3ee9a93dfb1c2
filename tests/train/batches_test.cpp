#include "bitflock/train/batches.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tests/support.h"

namespace bitflock {
namespace {

using testing::ElementsAre;

class Ramps : public ImageSource {
 public:
  [[nodiscard]] std::int64_t size() const override { return 17; }
  [[nodiscard]] Image load(std::int64_t /*index*/) const override {
    Image image = Image::blank(16, 16, 1);
    std::iota(image.pixels.begin(), image.pixels.end(), 0);
    return image;
  }
};

TrainingBatches batches_of(std::int64_t slice_size) {
  const Samples samples(std::make_shared<Ramps>(), to_ints(at::arange(17)));
  return {samples, {16, 16, "gray", "crop", 1, {0}, {1}}, {true, true}, Key(3), 7, slice_size};
}

Slice epoch_of(const TrainingBatches& batches, std::int64_t epoch) {
  Tensors images;
  Tensors labels;
  for (std::int64_t step = 3 * epoch; step < 3 * (epoch + 1); ++step) {
    for (std::int64_t index = 0; index < batches.slicing(step).count(); ++index) {
      const Slice slice = batches.load(step, index);
      images.push_back(slice.inputs[0]);
      labels.push_back(slice.labels);
    }
  }
  return {{at::cat(images)}, at::cat(labels)};
}

TEST(Slicing, ALoneImageJoinsTheSliceBeforeIt) {
  const auto sizes = [](Slicing slicing) {
    Ints all;
    for (std::int64_t slice = 0; slice < slicing.count(); ++slice)
      all.push_back(slicing.end(slice) - slicing.begin(slice));
    return all;
  };
  EXPECT_THAT(sizes({9, 4}), ElementsAre(4, 5));
  EXPECT_THAT(sizes({10, 4}), ElementsAre(4, 4, 2));
  EXPECT_THAT(sizes({1, 4}), ElementsAre(1));
  EXPECT_THAT(sizes({3, 1}), ElementsAre(1, 1, 1));
}

TEST(TrainingBatches, EachEpochShowsEverySampleOnceInAnotherOrder) {
  const Slice first = epoch_of(batches_of(3), 0);
  const Slice second = epoch_of(batches_of(3), 1);
  EXPECT_TRUE(std::get<0>(first.labels.sort()).equal(at::arange(17)));
  EXPECT_TRUE(std::get<0>(second.labels.sort()).equal(at::arange(17)));
  EXPECT_FALSE(first.labels.equal(second.labels));
}

// Image i holds one object, of class 0 unless it is the first; or none, if i is odd.
Samples annotated_ramps() {
  Annotations annotations{std::vector(17, ImageHeader{{16, 16}}), std::vector<Objects>(17)};
  for (std::size_t i = 0; i < 17; i += 2)
    annotations.objects[i] = {{{2, 2, 14, 3 + static_cast<double>(i + 2) / 2}, i == 0 ? 1 : 0}};
  return Samples::annotated(std::make_shared<Ramps>(), annotations).cut({{16, 16}});
}

TEST(TrainingBatches, AnEpochShowsEachImageOfADetectorOnce) {
  for (const std::int64_t slice_size : {2, 3}) {
    TrainingBatches batches = batches_of(slice_size);
    batches.samples = annotated_ramps();
    batches.augmentation = {};
    std::vector<double> heights;
    for (std::int64_t step = 0; step < 3; ++step) {
      for (std::int64_t slice = 0; slice < batches.slicing(step).count(); ++slice) {
        for (const Scene& scene : batches.load(step, slice).scenes)
          heights.push_back(scene.objects.empty() ? 0 : scene.objects[0].box.height());
      }
    }
    EXPECT_THAT(heights,
                testing::UnorderedElementsAre(0, 0, 0, 0, 0, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  }
}

TEST(ClassBalance, DrawsARareClassAsOftenAsACommonOne) {
  const ClassBalance balance(annotated_ramps());
  std::array<double, 3> shares{};  // of the rare class, the common one, and background
  for (std::uint64_t draw = 0; draw < 4000; ++draw) {
    const std::int64_t index = balance.draw(Key(draw)).index;
    shares[index == 0 ? 0 : 1 + index % 2] += 1.0 / 4000;
  }
  EXPECT_THAT(shares, testing::Pointwise(testing::DoubleNear(0.03), {0.39, 0.49, 0.12}));
}

TEST(TrainingBatches, AugmentationFollowsThePlaceInTheBatchAndNotTheSlice) {
  const at::Tensor images = epoch_of(batches_of(2), 0).inputs[0];
  EXPECT_TRUE(images.equal(epoch_of(batches_of(5), 0).inputs[0]));
  EXPECT_GT(std::get<0>(at::unique_dim(images, 0)).size(0), 10);
  const at::Tensor rises = images.select(3, 8).select(2, 8) > images.select(3, 7).select(2, 8);
  EXPECT_TRUE(rises.any().item<bool>() && !rises.all().item<bool>())
      << "some are flipped, and some not";
}

}  // namespace
}  // namespace bitflock
