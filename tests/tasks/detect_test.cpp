#include <gmock/gmock.h>

#include "bitflock/data/collage.h"
#include "bitflock/tasks/detect/anchors.h"
#include "bitflock/tasks/detect/average_precision.h"
#include "bitflock/tasks/detect/loss.h"
#include "bitflock/tasks/detect/suppression.h"
#include "tests/support.h"

namespace bitflock {
namespace {

Head small_head(double grid_scale) {
  return {Head::Family::yolov3,
          Head::Layout::channels_first,
          {64, 96},
          2,
          false,
          {{{8, 12}, 0, {{8, 8}, {10, 24}}, grid_scale},
           {{4, 6}, 1, {{30, 30}, {60, 40}}, grid_scale}}};
}

// Only the first scene has objects.
at::Tensor whole_loss(const Head& head, const at::Tensor& rows, const std::vector<Scene>& scenes) {
  const Tensors parts =
      anchor_loss(head, rows, head.priors(), scenes, assign_by_anchors(head, scenes[0].objects, 0));
  return parts[0] + parts[1];
}

TEST(DetectionLoss, DescentLeadsToTheObjects) {
  for (const double grid_scale : {1.0, 2.0}) {
    const Head head = small_head(grid_scale);
    const View view = View::whole(head.input);
    const Objects objects = {{{3, 5, 12, 30}, 0}, {{40, 10, 90, 60}, 1}, {{92, 60, 96, 64}, 1}};
    const std::vector<Scene> scenes = {{view, {view.core, view.core}, objects},
                                       {view, {view.core, view.core}}};
    const Tensors grids = {at::zeros({2, 14, 8, 12}).requires_grad_(),
                           at::zeros({2, 14, 4, 6}).requires_grad_()};
    for (int step = 0; step < 300; ++step) {
      const at::Tensor loss = whole_loss(head, head.rows(grids), scenes);
      const Tensors gradients = gradients_of(loss, at::ones_like(loss), grids);
      for (std::size_t i = 0; i < grids.size(); ++i)
        grids[i].detach().sub_(gradients[i].sign(), 0.05 * (1 - step / 300.0));
    }
    const auto found =
        sightings_in(head, {grids[0].detach(), grids[1].detach()}, scenes, {0.5, 0.45, 100});
    EXPECT_THAT(found[1].objects, testing::IsEmpty());
    ASSERT_EQ(found[0].objects.size(), objects.size());
    for (const Object& object : objects) {
      EXPECT_THAT(found[0].objects, testing::Contains(testing::Truly([&](const Object& one) {
                    return one.label == object.label && overlap(one.box, object.box) > 0.9;
                  })));
    }
  }
}

TEST(DetectionLoss, ACrowdIsNeitherObjectNorBackground) {
  const Head head = small_head(1);
  const at::Tensor rows = at::zeros({1, 240, 7});
  const auto loss_with = [&](const Objects& objects) {
    return whole_loss(head, rows, {{.objects = objects}}).item<double>();
  };
  EXPECT_NEAR(loss_with({{{0, 0, 48, 64}, 0, 1, true}}), loss_with({}) / 2, 1e-3);
}

TEST(DetectionLoss, CompleteIouIsTorchvisions) {
  // Centres and sizes of (0, 0, 4, 2) against (1, 0, 3, 6), and against (10, 10, 12, 11).
  const at::Tensor boxes = at::tensor({2.0F, 1.0F, 4.0F, 2.0F}).repeat({2, 1});
  const auto [complete, iou] = complete_iou(
      boxes, at::tensor({2.0F, 3.0F, 2.0F, 6.0F, 11.0F, 10.5F, 2.0F, 1.0F}).view({2, 4}));
  EXPECT_LT(relative_error(iou, at::tensor({0.25, 0.0})), 1e-6);
  EXPECT_LT(relative_error(complete, at::tensor({0.110577, -0.646226})), 1e-5);
}

TEST(AveragePrecision, ADifficultObjectCountsNeitherWay) {
  const Object plain{{0, 0, 10, 10}};
  const Object difficult{.box = {2, 0, 12, 10}, .difficult = true};
  const auto ap50_of = [&](const std::vector<Rect>& boxes) {
    Objects found;
    for (const Rect& box : boxes) found.push_back({box, 0, 1 / (1.0 + std::ssize(found))});
    AveragePrecision precision;
    precision.add_image(found, {plain, difficult});
    return precision.by_class().at(0).at_half;
  };
  EXPECT_EQ(ap50_of({plain.box}), 1);
  EXPECT_EQ(ap50_of({difficult.box, difficult.box, plain.box}), 1);
  // It is the nearer of the two, so the other is not found.
  EXPECT_EQ(ap50_of({difficult.box}), 0);
  // Unlike a crowd, it does not excuse all that lies in it.
  EXPECT_EQ(ap50_of({{10, 0, 12, 2}, plain.box}), 0.5);
}

TEST(AveragePrecision, AnOverlapThatEqualsAThresholdMeetsIt) {
  const Objects one = {{{0, 0, 10, 10}}};
  for (int pixels = 10; pixels < 20; ++pixels) {
    AveragePrecision precision;
    precision.add_image(one, one, {{{0, pixels / 20.0}}});
    EXPECT_DOUBLE_EQ(precision.by_class().at(0).mean, (pixels - 9) / 10.0) << pixels;
  }
}

TEST(DifficultObjects, StaySoBetweenWorkersAndInAMosaic) {
  const Object difficult{.box = {0, 0, 32, 32}, .difficult = true};
  std::vector<double> numbers;
  append_sighting(numbers, {View::whole({32, 32}), {difficult, {difficult.box, 0, 1, true}}});
  std::span<const double> rest = numbers;
  const Objects taken = take_sighting(rest).objects;
  EXPECT_TRUE(taken[0].difficult && !taken[0].crowd && taken[1].crowd && !taken[1].difficult);
  EXPECT_TRUE(rest.empty());
  const std::vector<Piece> pieces(4, {Image::blank(32, 32, 1), {difficult}});
  EXPECT_THAT(collage(pieces, {32, 32}, {}, Key(1)).objects,
              testing::AllOf(testing::Not(testing::IsEmpty()),
                             testing::Each(testing::Field(&Object::difficult, true))));
}

TEST(Anchors, LieAtTheClustersOfSizes) {
  const std::vector<Anchor> centres = {{10, 12}, {40, 15}, {20, 60}, {150, 140}};
  Random random(Key(1));
  std::vector<Anchor> sizes;
  for (std::size_t i = 0; i < 12000; ++i) {
    const Anchor centre = centres[i % 10 < 7 ? 0 : i % 10 - 6];
    sizes.push_back({centre.width * (1 + 0.03 * random.normal()),
                     centre.height * (1 + 0.03 * random.normal())});
  }
  const std::vector<Anchor> anchors = fit_anchors(sizes, 4, Key(2));
  for (std::size_t i = 0; i < centres.size(); ++i)
    EXPECT_GT(likeness(anchors[i], centres[i]), 0.97);
  EXPECT_EQ(fit_anchors({{5, 5}}, 3, Key(2)).size(), 3);
}

TEST(Tiles, AnObjectOfAnySizeAndPlaceIsMergedIntoOneBox) {
  Random random(Key(3));
  for (int trial = 0; trial < 300; ++trial) {
    const Size size = {150 + random.below(400), 150 + random.below(400)};
    const auto side = [&] { return 5 + 240 * random.uniform() * random.uniform(); };
    const Rect image = Rect::of(size);
    const Rect box = Rect::around(random.uniform() * image.right, random.uniform() * image.bottom,
                                  side(), side())
                         .within(image);
    std::vector<Sighting> sightings;
    double cores = 0;
    for (const View& view : Tiling{{80, 100}, 0.25, 1}.views({size})) {
      const Rect seen = box.within(Rect::of(view.window));
      sightings.push_back({view, seen.empty() ? Objects{} : Objects{{seen, 0, random.uniform()}}});
      cores += view.core.area();
    }
    EXPECT_EQ(cores, image.area());
    const Objects merged = merge_sightings(sightings, {0, 0.45, 100});
    ASSERT_EQ(merged.size(), 1) << trial;
    EXPECT_GT(overlap(merged[0].box, box), 0.99) << trial;
  }
}

}  // namespace
}  // namespace bitflock
