#include "bitflock/quant/ranges.h"

#include <array>
#include <limits>

namespace bitflock {
namespace {

// Positions are counted in bins from the extent's lower end.
class Axis {
 public:
  explicit Axis(const Histogram& histogram)
      : extent_(histogram.extent),
        bins_(std::ssize(histogram.counts)),
        width_((static_cast<double>(extent_.max) - extent_.min) / static_cast<double>(bins_)) {}

  [[nodiscard]] std::int64_t bins() const { return bins_; }
  [[nodiscard]] double width() const { return width_; }
  [[nodiscard]] std::int64_t edge_near(double value) const {
    return std::llround(
        std::clamp((value - extent_.min) / width_, 0.0, static_cast<double>(bins_)));
  }
  // The edges on either side of zero, which every range holds.
  [[nodiscard]] std::int64_t last_low() const {
    return static_cast<std::int64_t>(std::floor(zero()));
  }
  [[nodiscard]] std::int64_t first_high() const {
    return static_cast<std::int64_t>(std::ceil(zero()));
  }

  [[nodiscard]] Extent between(std::int64_t low, std::int64_t high) const {
    const auto edge = [&](std::int64_t index) {
      return static_cast<float>(extent_.min + static_cast<double>(index) * width_);
    };
    return {std::min(edge(low), 0.0F), high == bins_ ? extent_.max : std::max(edge(high), 0.0F)};
  }

 private:
  [[nodiscard]] double zero() const {
    return width_ > 0 ? std::min(-extent_.min / width_, static_cast<double>(bins_)) : 0;
  }

  Extent extent_;
  std::int64_t bins_;
  double width_;
};

// Sums over the bins below each edge: of count, count * value, count * value^2 and count * slope^2.
// A value is what the activation makes of a bin's centre, in units of a bin's width.
class Moments {
 public:
  explicit Moments(const Histogram& histogram) : below_(histogram.counts.size() + 1) {
    const double width = Axis(histogram).width();
    for (std::size_t edge = 0; edge < below_.size(); ++edge)
      edges_.push_back(histogram.response.empty() ? static_cast<double>(edge)
                                                  : histogram.response[edge] / width);
    for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin) {
      const auto count = static_cast<double>(histogram.counts[bin]);
      const double value = (edges_[bin] + edges_[bin + 1]) / 2;
      const double slope = edges_[bin + 1] - edges_[bin];
      below_[bin + 1] = {below_[bin][0] + count, below_[bin][1] + count * value,
                         below_[bin][2] + count * value * value,
                         below_[bin][3] + count * slope * slope};
    }
  }

  [[nodiscard]] double count(std::int64_t begin, std::int64_t end) const {
    return sum(0, begin, end);
  }
  // From clipping at two edges, and rounding between them in steps of so many bins.
  [[nodiscard]] double squared_error(std::int64_t low, std::int64_t high, double step) const {
    return squared_distance(0, low, edges_[low]) + sum(3, low, high) * step * step / 12 +
           squared_distance(high, std::ssize(below_) - 1, edges_[high]);
  }

 private:
  [[nodiscard]] double squared_distance(std::int64_t begin, std::int64_t end, double at) const {
    return sum(2, begin, end) - 2 * at * sum(1, begin, end) + at * at * sum(0, begin, end);
  }
  [[nodiscard]] double sum(std::size_t which, std::int64_t begin, std::int64_t end) const {
    return below_[end][which] - below_[begin][which];
  }

  std::vector<std::array<double, 4>> below_;
  std::vector<double> edges_;
};

// The widest wins ties.
template <class Cost>
std::int64_t cheapest(std::int64_t widest, std::int64_t narrowest, std::int64_t step, Cost cost) {
  std::int64_t best = widest;
  double least = cost(widest);
  for (std::int64_t edge = widest + step; (narrowest - edge) * step >= 0; edge += step) {
    const double candidate = cost(edge);
    if (candidate < least) {
      least = candidate;
      best = edge;
    }
  }
  return best;
}

double divergence(const std::vector<std::int64_t>& counts, const Moments& moments, std::int64_t low,
                  std::int64_t high, int levels) {
  const double inside = moments.count(low, high);
  const double all = moments.count(0, std::ssize(counts));
  double total = 0;
  for (std::int64_t level = 0; level < levels; ++level) {
    const std::int64_t begin = low + (high - low) * level / levels;
    const std::int64_t end = low + (high - low) * (level + 1) / levels;
    const auto used = std::count_if(counts.begin() + begin, counts.begin() + end,
                                    [](auto count) { return count > 0; });
    for (std::int64_t bin = begin; bin < end; ++bin) {
      const double clipped =
          moments.count(bin == low ? 0 : bin, bin + 1 == high ? std::ssize(counts) : bin + 1);
      if (clipped == 0) continue;
      if (used == 0) return std::numeric_limits<double>::infinity();
      const double rounded = moments.count(begin, end) / static_cast<double>(used) / inside;
      total += clipped / all * std::log(clipped / all / rounded);
    }
  }
  return total;
}

// A constant channel or a flat background puts many values into one bin. Rounding does them no
// harm, but the divergence would give up most of the range to resolve that bin.
std::vector<std::int64_t> without_spikes(std::vector<std::int64_t> counts) {
  const std::vector<std::int64_t> original = counts;
  for (std::size_t bin = 0; bin < counts.size(); ++bin) {
    const std::int64_t before = bin > 0 ? original[bin - 1] : 0;
    const std::int64_t after = bin + 1 < counts.size() ? original[bin + 1] : 0;
    const std::int64_t neighbour = std::max(before, after);
    if (neighbour > 0 && counts[bin] > 2 * neighbour) counts[bin] = neighbour;
  }
  return counts;
}

}  // namespace

Histogram Histogram::trimmed() const {
  const Axis axis(*this);
  std::int64_t low = 0;
  std::int64_t high = axis.bins();
  while (low < axis.last_low() && counts[low] == 0) ++low;
  while (high > std::max(axis.first_high(), low + 1) && counts[high - 1] == 0) --high;
  return {axis.between(low, high), {counts.begin() + low, counts.begin() + high}, zeros};
}

Extent percentile_range(const Histogram& histogram, double percentile) {
  const Axis axis(histogram);
  const Moments moments(histogram);
  const double tail = (moments.count(0, axis.bins()) + static_cast<double>(histogram.zeros)) *
                      (1 - percentile / 100);
  std::int64_t low = 0;
  std::int64_t high = axis.bins();
  while (low < axis.last_low() && moments.count(0, low + 1) <= tail) ++low;
  while (high > axis.first_high() && moments.count(high - 1, axis.bins()) <= tail) --high;
  // A tensor that hardly ever leaves zero keeps its rare values.
  return high - low <= 1 ? histogram.extent : axis.between(low, high);
}

Extent mse_range(const Histogram& histogram, int levels) {
  const Axis axis(histogram);
  const Moments moments(histogram);
  const auto error = [&](std::int64_t low, std::int64_t high) {
    return moments.squared_error(low, high, static_cast<double>(high - low) / (levels - 1));
  };
  std::int64_t low = 0;
  std::int64_t high = axis.bins();
  constexpr int kRounds = 4;  // the ends hardly affect each other
  for (int round = 0; round < kRounds; ++round) {
    high = cheapest(axis.bins(), std::max(axis.first_high(), low + 1), -1,
                    [&](auto edge) { return error(low, edge); });
    low = cheapest(0, std::min(axis.last_low(), high - 1), 1,
                   [&](auto edge) { return error(edge, high); });
  }
  return axis.between(low, high);
}

double mse_step(const Histogram& histogram, std::int64_t low, std::int64_t high,
                const std::vector<double>& steps) {
  if (steps.size() == 1 || histogram.extent.max <= histogram.extent.min) return steps.front();
  const Axis axis(histogram);
  const Moments moments(histogram);
  return std::ranges::min(steps, {}, [&](double step) {
    const std::int64_t first = axis.edge_near(static_cast<double>(low) * step);
    const std::int64_t last = axis.edge_near(static_cast<double>(high) * step);
    return moments.squared_error(first, last, step / axis.width());
  });
}

Extent entropy_range(const Histogram& histogram, int levels) {
  const Axis axis(histogram);
  const std::vector<std::int64_t> counts = without_spikes(histogram.counts);
  const Moments moments({histogram.extent, counts});
  // Candidates clip both signs at one magnitude, in bins from zero.
  const auto low_at = [&](std::int64_t reach) {
    return std::max<std::int64_t>(0, axis.last_low() - reach);
  };
  const auto high_at = [&](std::int64_t reach) {
    return std::min(axis.bins(), axis.first_high() + reach);
  };
  constexpr std::int64_t kStride = 8;
  const std::int64_t reach =
      cheapest(std::max(axis.last_low(), axis.bins() - axis.first_high()), levels, -kStride,
               [&](auto candidate) {
                 return divergence(counts, moments, low_at(candidate), high_at(candidate), levels);
               });
  return axis.between(low_at(reach), high_at(reach));
}

}  // namespace bitflock
