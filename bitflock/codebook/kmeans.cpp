#include "bitflock/codebook/kmeans.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_solve.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "bitflock/exec/step.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/kernels/nearest.h"

namespace bitflock {
namespace {

constexpr std::int64_t kSliceProducts = 1 << 24;
constexpr std::int64_t kMostSlices = 64;

// The cost of c is c'Gc - 2 (Gv)'c, and a part that is the same for every codeword.
class KMeans {
 public:
  KMeans(const Blocks& blocks, const KMeansOptions& options, Fleet& fleet)
      : options_(options),
        fleet_(fleet),
        length_(blocks.values.size(2)),
        values_(blocks.values.reshape({-1, length_})),
        pulls_(blocks.values.bmm(blocks.metrics)),
        metrics_(blocks.metrics.flatten(1).contiguous()),
        weights_(blocks.weights.contiguous()),
        spread_(values_.std(0, false)),
        powers_(((pulls_ * blocks.values).sum(2) * weights_).flatten().cumsum(0, at::kDouble)),
        slices_(std::clamp<std::int64_t>(values_.numel() * options.count / kSliceProducts, 1,
                                         std::min(kMostSlices, pulls_.size(0)))) {}

  Clusters run() {
    Ints starts;
    for (std::int64_t k = 0; k < options_.count; ++k)
      starts.push_back(permuted(options_.key, values_.size(0), k));
    adopt(values_.index_select(0, int_tensor(starts)));
    auto rounds = fleet_.stream(
        options_.iterations + 1, [&](std::int64_t) { return slices_; },
        [](std::int64_t, std::int64_t slice) { return slice; });
    for (std::int64_t round = 0; round < options_.iterations; ++round) {
      if (fleet_.stop_signal() != 0) throw Stopped(fleet_.stop_signal());
      adopt(moved(fleet_.sum(rounds.next(), std::bind_front(&KMeans::sums_of, this)), round));
    }
    adopt(rounded_to_halves(codewords_));
    Tensors parts;
    for (const auto& found : fleet_.gather(rounds.next(), std::bind_front(&KMeans::assign, this)))
      parts.push_back(at::tensor(found, at::kInt));
    return {codewords_, at::cat(parts).to(at::kLong).view_as(weights_)};
  }

 private:
  [[nodiscard]] at::Tensor part_of(const at::Tensor& by_place, std::int64_t slice) const {
    const std::int64_t places = by_place.size(0);
    return by_place.slice(0, slice * places / slices_, (slice + 1) * places / slices_);
  }

  void adopt(const at::Tensor& codewords) {
    codewords_ = codewords;
    const at::Tensor columns =
        at::constant_pad_nd(codewords.t(), {0, -options_.count & (kernels::kCodewordMultiple - 1)});
    columns_ = (columns * -2).contiguous();
    squares_ = (columns.unsqueeze(0) * columns.unsqueeze(1)).flatten(0, 1).contiguous();
  }

  [[nodiscard]] std::vector<std::int32_t> assign(std::int64_t slice) const {
    const at::Tensor pulls = part_of(pulls_, slice);
    const at::Tensor offsets = part_of(metrics_, slice).mm(squares_);
    offsets.slice(1, options_.count).fill_(HUGE_VAL);
    const std::int64_t rows = pulls.size(1);
    std::vector<std::int32_t> found(pulls.size(0) * rows);
    for (std::int64_t place = 0; place < pulls.size(0); ++place) {
      kernels::find_least(elements<float>(pulls[place]), elements<float>(columns_),
                          elements<float>(offsets[place]),
                          std::span(found).subspan(place * rows, rows));
    }
    return found;
  }

  // For each cluster its members' weighted G, their weighted Gv, and their number.
  [[nodiscard]] at::Tensor sums_of(std::int64_t slice) const {
    const std::vector<std::int32_t> found = assign(slice);
    const at::Tensor pulls = part_of(pulls_, slice);
    const at::Tensor weights = part_of(weights_, slice);
    const at::Tensor sums = at::zeros({options_.count, length_});
    const at::Tensor masses = at::zeros({pulls.size(0), options_.count});
    const at::Tensor counts = at::zeros({options_.count, 1});
    const std::int64_t rows = pulls.size(1);
    for (std::int64_t place = 0; place < pulls.size(0); ++place) {
      kernels::add_to_clusters(elements<float>(pulls[place]), elements<float>(weights[place]),
                               std::span(found).subspan(place * rows, rows), elements<float>(sums),
                               elements<float>(masses[place]), elements<float>(counts));
    }
    return at::cat({masses.t().mm(part_of(metrics_, slice)), sums, counts}, 1).flatten();
  }

  [[nodiscard]] at::Tensor moved(const at::Tensor& sums, std::int64_t round) const {
    const auto parts = sums.view({options_.count, -1})
                           .to(at::kDouble)
                           .split_with_sizes({length_ * length_, length_, 1}, 1);
    const at::Tensor& counts = parts[2];
    const at::Tensor empty = counts == 0;
    const at::Tensor matrices =
        parts[0].unflatten(1, {length_, length_}) + empty.unsqueeze(2) * at::eye(length_);
    at::Tensor codewords =
        at::linalg_solve(matrices, parts[1].unsqueeze(2)).squeeze(2).to(at::kFloat).contiguous();
    const Key key = options_.key.with(round);
    if (options_.annealed) {
      // What the mean of the members would get from noise on each of them.
      const double heat =
          1 - static_cast<double>(round + 1) / static_cast<double>(options_.iterations);
      codewords += normal_tensor(codewords.sizes().vec(), std::sqrt(heat), key.with(0)) * spread_ *
                   counts.clamp_min(1).rsqrt().to(at::kFloat);
    }
    // An empty cluster tries one block a round, drawn by its power so that zeros are passed over.
    Random random(key.with(1));
    const std::span<const double> powers = elements<double>(powers_);
    for (const std::int64_t k : to_ints(empty.flatten().nonzero())) {
      const auto drawn = std::ranges::lower_bound(powers, random.uniform() * powers.back());
      codewords[k].copy_(values_[std::min(drawn, powers.end() - 1) - powers.begin()]);
    }
    return codewords;
  }

  const KMeansOptions& options_;
  Fleet& fleet_;
  std::int64_t length_;
  at::Tensor values_;
  at::Tensor pulls_;  // Gv
  at::Tensor metrics_;
  at::Tensor weights_;
  at::Tensor spread_;
  at::Tensor powers_;  // cumulative
  std::int64_t slices_;
  at::Tensor codewords_;
  at::Tensor columns_;  // -2c
  at::Tensor squares_;  // cc', a column for each
};

}  // namespace

Clusters k_means(const Blocks& blocks, const KMeansOptions& options, Fleet& fleet) {
  return KMeans(blocks, options, fleet).run();
}

}  // namespace bitflock
