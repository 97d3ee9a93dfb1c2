#include "bitflock/codec/curves.h"

#include <algorithm>
#include <cmath>

namespace bitflock {
namespace {

// The logarithm of the rate by the quality, as Fritsch and Carlson's cubic, which never overshoots.
class LogRate {
 public:
  explicit LogRate(std::vector<RatePoint> points) {
    std::ranges::stable_sort(points, {}, &RatePoint::decibels);
    for (const RatePoint& point : points) {
      if (!x_.empty() && point.decibels == x_.back()) continue;
      x_.push_back(point.decibels);
      y_.push_back(std::log(point.bpp));
    }
  }

  [[nodiscard]] double lowest() const { return x_.front(); }
  [[nodiscard]] double highest() const { return x_.back(); }

  double operator()(double x) const {
    if (x_.size() == 1) return y_[0];
    const std::size_t i = std::upper_bound(x_.begin() + 1, x_.end() - 1, x) - x_.begin() - 1;
    const double t = (x - x_[i]) / width(i);
    const double bend = (1 - t) * (slope(i) - secant(i)) + t * (secant(i) - slope(i + 1));
    return y_[i] + width(i) * t * (secant(i) + (1 - t) * bend);
  }

 private:
  [[nodiscard]] double width(std::size_t i) const { return x_[i + 1] - x_[i]; }
  [[nodiscard]] double secant(std::size_t i) const { return (y_[i + 1] - y_[i]) / width(i); }

  [[nodiscard]] double end_slope(std::size_t own, std::size_t next) const {
    const double guess =
        ((2 * width(own) + width(next)) * secant(own) - width(own) * secant(next)) /
        (width(own) + width(next));
    if (guess * secant(own) <= 0) return 0;
    return std::abs(guess) > 3 * std::abs(secant(own)) ? 3 * secant(own) : guess;
  }

  [[nodiscard]] double slope(std::size_t i) const {
    if (x_.size() == 2) return secant(0);
    if (i == 0) return end_slope(0, 1);
    if (i + 1 == x_.size()) return end_slope(i - 1, i - 2);
    if (secant(i - 1) * secant(i) <= 0) return 0;
    const double before = 2 * width(i) + width(i - 1);
    const double after = width(i) + 2 * width(i - 1);
    return (before + after) / (before / secant(i - 1) + after / secant(i));
  }

  std::vector<double> x_;
  std::vector<double> y_;
};

}  // namespace

std::optional<double> bd_rate(const std::vector<RatePoint>& curve,
                              const std::vector<RatePoint>& anchor) {
  constexpr int kSamples = 2000;
  if (curve.empty() || anchor.empty()) return std::nullopt;
  const LogRate own(curve);
  const LogRate other(anchor);
  const double low = std::max(own.lowest(), other.lowest());
  const double high = std::min(own.highest(), other.highest());
  if (low > high) return std::nullopt;
  double sum = 0;
  for (int i = 0; i < kSamples; ++i) {
    const double decibels = low + (high - low) * (i + 0.5) / kSamples;
    sum += own(decibels) - other(decibels);
  }
  return 100 * std::expm1(sum / kSamples);
}

}  // namespace bitflock
