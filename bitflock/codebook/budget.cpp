#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "bitflock/codebook/plan.h"
#include "bitflock/graph/codebooks.h"

namespace bitflock {
namespace {

constexpr std::int64_t kLongestChosen = 36;
constexpr std::int64_t kMostChosen = 2048;
// Clustering takes time in proportion to the count.
constexpr std::int64_t kMostOperations = 2'200'000'000;
// Permuting and training change some names.
constexpr std::int64_t kSpareBytesPerNode = 16;

struct Choice {
  CodebookSize size;
  std::int64_t bytes;
  double harm;
};

// Each bit a weight quarters the error, and longer blocks come closer to that bound. A layer's
// error counts for more the more weights it has, but less than in proportion.
double harm_of(const PlannedLayer& layer, CodebookSize size) {
  constexpr double kDelicacy = 30;
  if (size.count == 0) return 0;
  const auto length = static_cast<double>(size.length);
  const double error = std::pow(size.count, -2 / length) * (1 + 1 / length);
  return error * std::sqrt(layer.elements()) * (layer.is_delicate ? kDelicacy : 1);
}

// The smallest comes first.
std::vector<Choice> choices_of(const PlannedLayer& layer) {
  std::vector<Choice> choices;
  const auto add = [&](CodebookSize size) {
    choices.push_back({size, layer.bytes_at(size), harm_of(layer, size)});
  };
  const bool is_open = !layer.is_given && !layer.is_exact;
  add(is_open ? CodebookSize{layer.size.length, 0} : layer.size);
  for (std::int64_t length = 1; is_open && length <= kLongestChosen; ++length) {
    if (layer.filter_length % length != 0 || (length % layer.taps != 0 && layer.taps % length != 0))
      continue;
    const std::int64_t most =
        std::min({layer.most_codewords(length), kMostChosen,
                  std::max<std::int64_t>(256, kMostOperations / layer.elements())});
    for (std::int64_t count = 2; count <= most; count *= 2) add({length, count});
  }
  std::ranges::stable_sort(choices, {}, &Choice::bytes);
  return choices;
}

// From the smallest sizes, it takes the step that gains most for its bytes, while any fits.
void spend(std::vector<PlannedLayer>& layers, std::int64_t spare) {
  std::vector<std::vector<Choice>> choices;
  std::vector<Choice> chosen;
  for (const PlannedLayer& layer : layers)
    chosen.push_back(choices.emplace_back(choices_of(layer)).front());
  while (true) {
    double best_gain = 0;
    std::pair<std::size_t, Choice> best{};
    for (std::size_t i = 0; i < layers.size(); ++i) {
      for (const Choice& choice : choices[i]) {
        const std::int64_t cost = choice.bytes - chosen[i].bytes;
        const double gain =
            (chosen[i].harm - choice.harm) / static_cast<double>(std::max<std::int64_t>(cost, 1));
        if (cost > spare || gain <= best_gain) continue;
        best_gain = gain;
        best = {i, choice};
      }
    }
    if (best_gain == 0) break;
    spare -= best.second.bytes - chosen[best.first].bytes;
    chosen[best.first] = best.second;
  }
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i].size = chosen[i].size;
}

// A graph whose file is as large as the result's.
Graph stand_in(const CodebookPlan& plan) {
  Graph graph = plan.graph;
  for (const PlannedLayer& layer : plan.clustered()) {
    set_codebook(graph, layer.weights,
                 {at::zeros({layer.size.count, layer.size.length}),
                  at::zeros({layer.elements() / layer.size.length}, at::kLong),
                  layer.has_gain ? at::ones({layer.filters}) : at::Tensor(), layer.axis});
  }
  return graph;
}

}  // namespace

void fit_budget(CodebookPlan& plan, std::int64_t budget, const FileSize& file_size) {
  const auto size_after = [&](std::int64_t spare) {
    spend(plan.layers, spare);
    return file_size(stand_in(plan)) + kSpareBytesPerNode * std::ssize(plan.graph.nodes);
  };
  const std::int64_t least = size_after(0);
  if (least > budget)
    throw InputError(
        "codebook.size is {} bytes, but this model's file needs at least {}{}", budget, least,
        std::ranges::any_of(plan.layers, &PlannedLayer::is_given) ? " with these codebook.layers"
                                                                  : "");
  // The layers' bytes are estimates, so the file has the last word.
  for (std::int64_t spare = budget - least, margin = 1;; margin *= 2) {
    const std::int64_t excess = size_after(spare) - budget;
    if (excess <= 0) return;
    spare = std::max<std::int64_t>(0, spare - excess - margin);
  }
}

}  // namespace bitflock
