
#include <ATen/TensorOperators.h>

#include "bitflock/base/activity.h"
#include "bitflock/codebook/clustering.h"
#include "bitflock/graph/builder.h"
#include "bitflock/kernels/matrix_product.h"
#include "bitflock/passes/channel_groups.h"
#include "bitflock/quant/activation_cache.h"

namespace bitflock {
namespace {

constexpr std::int64_t kMostSwaps = 10000;
constexpr std::int64_t kMostFilters = 512;  // that a layer's covariance is taken from

double log_determinant(std::vector<double> matrix, std::int64_t size) {
  constexpr double kFloor = 1e-30;
  double sum = 0;
  for (std::int64_t i = 0; i < size; ++i) {
    const double pivot = std::max(matrix[i * size + i], kFloor);
    sum += std::log(pivot);
    for (std::int64_t row = i + 1; row < size; ++row) {
      const double factor = matrix[i * size + row] / pivot;
      for (std::int64_t column = row; column < size; ++column)
        matrix[row * size + column] -= factor * matrix[i * size + column];
    }
  }
  return sum;
}

// A layer whose blocks span several of its input channels. The error of a codebook grows with the
// determinant of their covariance.
class Reader {
 public:
  Reader(const Graph& graph, const PlannedLayer& layer)
      : length_(layer.size.length), span_(length_ / layer.taps) {
    const std::int64_t stride = (layer.filters + kMostFilters - 1) / kMostFilters;
    const at::Tensor filters =
        filters_to_cluster(graph, layer).first.slice(0, 0, INT64_MAX, stride);
    filters_ = filters.size(0);
    channels_ = filters.t().contiguous().view({-1, layer.taps * filters_});
    block_.resize(length_ * filters_);
  }

  [[nodiscard]] std::int64_t span() const { return span_; }
  [[nodiscard]] at::Tensor powers() const { return channels_.square().sum(1); }

  double start(const Ints& order) {
    products_.assign(order.size() / span_, std::vector<float>(length_ * length_));
    total_.assign(length_ * length_, 0);
    for (std::int64_t place = 0; place < std::ssize(products_); ++place)
      replace(place, products_at(order, place));
    // A floor, for blocks that span fewer dimensions than they have.
    const auto trace = powers().sum().item<double>();
    for (std::int64_t i = 0; i < length_; ++i)
      total_[i * (length_ + 1)] += 1e-4 * trace / static_cast<double>(length_);
    return cost();
  }

  /// After the order's channels at these two positions have changed places.
  double swapped(const Ints& order, std::int64_t first, std::int64_t second) {
    replaced_.clear();
    for (const std::int64_t place : {first / span_, second / span_})
      replaced_.emplace_back(place, replace(place, products_at(order, place)));
    return cost();
  }

  void undo() {
    for (; !replaced_.empty(); replaced_.pop_back())
      replace(replaced_.back().first, std::move(replaced_.back().second));
  }

 private:
  [[nodiscard]] double cost() const {
    return log_determinant(total_, length_) / static_cast<double>(length_);
  }

  std::vector<float> products_at(const Ints& order, std::int64_t place) {
    const std::int64_t size = channels_.size(1);
    for (std::int64_t i = 0; i < span_; ++i)
      std::copy_n(channels_.const_data_ptr<float>() + order[place * span_ + i] * size, size,
                  &block_[i * size]);
    std::vector<float> products(length_ * length_);
    const kernels::Strided rows{block_.data(), length_, filters_, filters_};
    kernels::matrix_product(rows, rows.transposed(), products);
    return products;
  }

  std::vector<float> replace(std::int64_t place, std::vector<float> products) {
    for (std::size_t i = 0; i < total_.size(); ++i)
      total_[i] += static_cast<double>(products[i]) - products_[place][i];
    return std::exchange(products_[place], std::move(products));
  }

  std::int64_t length_;
  std::int64_t span_;  // channels in a block
  std::int64_t filters_;
  at::Tensor channels_;  // [channels, taps * filters]
  std::vector<float> block_;
  std::vector<std::vector<float>> products_;  // at each place
  std::vector<double> total_;
  std::vector<std::pair<std::int64_t, std::vector<float>>> replaced_;
};

// Channels of like power take the same position in their blocks.
Ints dealt_by_power(const Reader& reader) {
  const Ints sorted = to_ints(reader.powers().argsort(/*stable=*/true, 0, false));
  const std::int64_t places = std::ssize(sorted) / reader.span();
  Ints order(sorted.size());
  for (std::int64_t i = 0; i < std::ssize(sorted); ++i)
    order[i % places * reader.span() + i / places] = sorted[i];
  return order;
}

Ints best_order(std::vector<Reader> readers, std::int64_t size, Key key) {
  const auto start = [&](const Ints& order) {
    double sum = 0;
    for (Reader& reader : readers) sum += reader.start(order);
    return sum;
  };
  Ints order = counting(size);
  if (const Ints dealt = dealt_by_power(readers.front()); start(dealt) < start(order))
    order = dealt;
  double least = start(order);
  Random random(key);
  for (std::int64_t attempt = 0; attempt < std::min(kMostSwaps, 2 * size * size); ++attempt) {
    const std::int64_t first = random.below(size);
    const std::int64_t second = random.below(size);
    std::swap(order[first], order[second]);
    double cost = 0;
    for (Reader& reader : readers) cost += reader.swapped(order, first, second);
    if (cost < least) {
      least = cost;
      continue;
    }
    std::swap(order[first], order[second]);
    for (Reader& reader : readers) reader.undo();
  }
  return order;
}

std::vector<PlannedLayer> spanning_readers(const ChannelGroup& group, const CodebookPlan& plan) {
  std::vector<PlannedLayer> layers = plan.clustered();
  std::erase_if(layers, [&](const PlannedLayer& layer) {
    return layer.size.length <= layer.taps || layer.size.length % layer.taps != 0 ||
           std::ranges::count(group.readers, layer.weights) == 0;
  });
  return layers;
}

void reorder(Graph& graph, const ChannelGroup& group, const Ints& order, Builder& builder) {
  for (const auto& [name, axis] : group.parameters) {
    at::Tensor& values = graph.initializers.at(name);
    values = values.index_select(axis, int_tensor(order));
  }
  // Distillation compares the tensors that a student and its teacher call the same.
  for (const std::string& name : group.activations)
    rename_tensor(graph, name, builder.fresh_name(name + "_p"));
}

bool computes_alike(const Model& first, const Model& second, const PlainSlices& probe,
                    Fleet& fleet) {
  const FixedModel before(first, fleet.threads());
  const FixedModel after(second, fleet.threads());
  auto batches =
      fleet.sweep(1, [&](std::int64_t slice) { return probe.load(slice).to(fleet.device()); });
  const std::vector<double> powers = fleet.gather(batches.next(), [&](const Slice& slice) {
    const Tensors outputs = before(slice.inputs);
    return std::vector{power_between(outputs, {}), power_between(outputs, after(slice.inputs))};
  })[0];
  constexpr double kRoundingNoise = 1e-8;
  return powers[1] <= powers[0] * kRoundingNoise;
}

}  // namespace

Graph permute_channels(const CodebookPlan& plan, const Runtime& runtime, const PlainSlices& probe,
                       Key key, Fleet& fleet, Progress& progress) {
  set_activity("permuting channels");
  TensorSet exact;
  for (const PlannedLayer& layer : plan.layers) {
    if (layer.is_exact) exact.insert(layer.weights);
  }
  std::vector<ChannelGroup> groups = channel_groups(plan.graph, exact);
  std::erase_if(groups, [&](const auto& group) { return spanning_readers(group, plan).empty(); });
  if (groups.empty()) return plan.graph;

  Graph graph = plan.graph;
  Builder builder(graph);
  std::size_t done = 0;
  for (auto batches = fleet.sweep(std::ssize(groups), [](std::int64_t index) { return index; });
       !batches.done();) {
    if (fleet.stop_signal() != 0) throw Stopped(fleet.stop_signal());
    const auto search = [&](std::int64_t index) {
      std::vector<Reader> readers;
      for (const PlannedLayer& layer : spanning_readers(groups[index], plan))
        readers.emplace_back(plan.graph, layer);
      return best_order(std::move(readers), groups[index].size, key.with(index));
    };
    for (const Ints& order : fleet.gather(batches.next(), search))
      reorder(graph, groups[done++], order, builder);
  }
  // The groups are found without shapes, which an unusual graph could mislead.
  if (computes_alike({plan.graph, runtime}, {graph, runtime}, probe, fleet)) return graph;
  progress.note(
      "note: another order of channels would change this model's output, so they keep theirs");
  return plan.graph;
}

}  // namespace bitflock
