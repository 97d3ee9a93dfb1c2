#include "bitflock/tasks/detect/anchors.h"

#include <cmath>

namespace bitflock {
namespace {

constexpr std::int64_t kMostSizes = 10000;
constexpr int kStarts = 5;
constexpr int kRounds = 30;

std::size_t likest(const std::vector<Anchor>& anchors, Anchor size) {
  return std::ranges::max_element(anchors, {},
                                  [&](Anchor anchor) { return likeness(anchor, size); }) -
         anchors.begin();
}

// As in k-means++, each is the likelier the less it is like those before.
std::vector<Anchor> first_guess(const std::vector<Anchor>& sizes, std::int64_t count,
                                Random& random) {
  std::vector<Anchor> anchors;
  std::vector<double> unlike(sizes.size(), 1);
  while (std::ssize(anchors) < count) {
    double left = 0;
    for (const double value : unlike) left += value * value;
    left *= random.uniform();
    std::size_t chosen = 0;
    for (; chosen + 1 < sizes.size() && left >= unlike[chosen] * unlike[chosen]; ++chosen)
      left -= unlike[chosen] * unlike[chosen];
    anchors.push_back(sizes[chosen]);
    for (std::size_t i = 0; i < sizes.size(); ++i)
      unlike[i] = std::min(unlike[i], 1 - likeness(anchors.back(), sizes[i]));
  }
  return anchors;
}

// Moves each anchor to the mean of its boxes, and returns how well they fitted before.
double improve(std::vector<Anchor>& anchors, const std::vector<Anchor>& sizes) {
  std::vector<Anchor> sums(anchors.size(), Anchor{0, 0});
  std::vector<double> counts(anchors.size());
  double fit = 0;
  for (const Anchor& size : sizes) {
    const std::size_t own = likest(anchors, size);
    fit += likeness(anchors[own], size);
    sums[own] = {sums[own].width + size.width, sums[own].height + size.height};
    ++counts[own];
  }
  for (std::size_t i = 0; i < anchors.size(); ++i) {
    if (counts[i] > 0) anchors[i] = {sums[i].width / counts[i], sums[i].height / counts[i]};
  }
  return fit;
}

}  // namespace

double likeness(Anchor a, Anchor b) {
  const double shared = std::min(a.width, b.width) * std::min(a.height, b.height);
  return shared / (a.width * a.height + b.width * b.height - shared);
}

std::vector<Anchor> fit_anchors(std::vector<Anchor> sizes, std::int64_t count, Key key) {
  if (std::ssize(sizes) > kMostSizes) {
    std::vector<Anchor> drawn(kMostSizes);
    for (std::int64_t i = 0; i < kMostSizes; ++i)
      drawn[i] = sizes[permuted(key.with(Purpose::subset), std::ssize(sizes), i)];
    sizes = std::move(drawn);
  }
  Random random(key);
  std::vector<Anchor> best;
  double best_fit = -1;
  for (int start = 0; start < kStarts; ++start) {
    std::vector<Anchor> anchors = first_guess(sizes, count, random);
    double fit = 0;
    for (int round = 0; round < kRounds; ++round) fit = improve(anchors, sizes);
    if (fit <= best_fit) continue;
    best_fit = fit;
    best = anchors;
  }
  const auto rounded = [](double side) { return std::max(1.0, std::round(side * 10) / 10); };
  for (Anchor& anchor : best) anchor = {rounded(anchor.width), rounded(anchor.height)};
  std::ranges::stable_sort(best, {}, [](Anchor anchor) { return anchor.width * anchor.height; });
  return best;
}

}  // namespace bitflock
