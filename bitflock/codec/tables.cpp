#include "bitflock/codec/tables.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "bitflock/base/whole_json.h"
#include "bitflock/codec/distributions.h"

namespace bitflock {
namespace {

using nlohmann::json;

constexpr int kTablesFormat = 1;
constexpr std::uint32_t kTotal = 1U << kProbabilityBits;
constexpr int kLongestShift = 12;
constexpr std::int32_t kFarthest = 1 << 14;
// From 0.11 to 256 in equal ratios.
constexpr int kScales = 96;
constexpr double kLogScaleRange = 7.752452357;

std::int32_t fixed_point(double value) {
  return static_cast<std::int32_t>(std::round(std::ldexp(value, kFractionBits)));
}

// For the values from `low` to `high`, where `below` gives the mass. A wide table takes several in
// an entry, for as long as the middle half of the mass spans enough entries.
Table table_of(const std::function<double(double)>& below, double low, double high,
               double middle_half) {
  constexpr double kLeastEntries = 8;
  Table table{static_cast<std::int32_t>(std::floor(low + 0.5))};
  while (middle_half >= std::ldexp(2 * kLeastEntries, table.shift)) ++table.shift;
  const int step = 1 << table.shift;
  std::vector<std::int64_t> sizes;
  double outside = 1;
  for (std::int32_t value = table.first; value <= high + 0.5; value += step) {
    const double mass = below(value + step - 0.5) - below(value - 0.5);
    outside -= mass;
    sizes.push_back(std::llround(mass * kTotal));
  }
  sizes.push_back(std::llround(outside * kTotal));
  std::int64_t total = 0;
  for (std::int64_t& size : sizes) total += size = std::max<std::int64_t>(size, 1);
  for (; total != kTotal; total += total < kTotal ? 1 : -1)
    *std::ranges::max_element(sizes) += total < kTotal ? 1 : -1;
  table.starts.assign(1, 0);
  for (const std::int64_t size : sizes)
    table.starts.push_back(table.starts.back() + static_cast<std::uint32_t>(size));
  return table;
}

// [first, shift, each entry's frequency...]
json stored(const std::vector<Table>& tables) {
  json all = json::array();
  for (const Table& table : tables) {
    json& numbers = all.emplace_back(json{table.first, table.shift});
    for (std::size_t i = 1; i < table.starts.size(); ++i)
      numbers.push_back(table.starts[i] - table.starts[i - 1]);
  }
  return all;
}

[[noreturn]] void refuse_tables() {
  throw InputError("the model's metadata {} is missing or damaged", kTablesKey);
}

std::vector<Table> parsed(const json& all) {
  std::vector<Table> tables;
  for (const Ints& numbers : all.get<std::vector<Ints>>()) {
    if (numbers.size() < 4 || numbers[0] < -kFarthest || numbers[1] < 0 ||
        numbers[1] > kLongestShift ||
        numbers[0] > kFarthest - ((std::ssize(numbers) - 3) << numbers[1]))
      refuse_tables();
    Table& table = tables.emplace_back(
        Table{static_cast<std::int32_t>(numbers[0]), static_cast<int>(numbers[1]), {0}});
    for (std::size_t i = 2; i < numbers.size(); ++i) {
      if (numbers[i] < 1 || numbers[i] > kTotal - table.starts.back()) refuse_tables();
      table.starts.push_back(table.starts.back() + static_cast<std::uint32_t>(numbers[i]));
    }
    if (table.starts.back() != kTotal) refuse_tables();
  }
  return tables;
}

}  // namespace

Tables Tables::fitted_to(const Graph& graph) {
  // Beyond these lies less than the least frequency.
  constexpr double kTailLogit = 14;
  constexpr double kTailDeviations = 4.8;
  constexpr double kQuartileLogit = 1.1;
  constexpr double kQuartileDeviations = 0.675;
  constexpr double kLargestMedian = 2048;
  Tables tables;
  const at::Tensor& quantiles = codec_weights(graph, kQuantiles, 3);
  for (const BottleneckChannel& channel : BottleneckChannel::all_of(graph)) {
    const double median = std::clamp(quantiles[std::ssize(tables.medians)][0][1].item<double>(),
                                     -kLargestMedian, kLargestMedian);
    tables.medians.push_back(fixed_point(median));
    tables.channels.push_back(
        table_of([&](double x) { return logistic(channel.logit(median + x)); },
                 channel.quantile(-kTailLogit) - median, channel.quantile(kTailLogit) - median,
                 channel.quantile(kQuartileLogit) - channel.quantile(-kQuartileLogit)));
  }
  if (codec_kind(graph) == CodecKind::factorized) return tables;
  const auto scale_at = [](double index) {
    return kLeastScale * portable_exp(kLogScaleRange * index / (kScales - 1));
  };
  for (int index = 0; index < kScales; ++index) {
    const double scale = scale_at(index);
    if (index > 0) tables.bounds.push_back(fixed_point(scale_at(index - 0.5)));
    const double reach = kTailDeviations * scale;
    tables.scales.push_back(table_of([&](double x) { return normal_below(x / scale); }, -reach,
                                     reach, 2 * kQuartileDeviations * scale));
  }
  return tables;
}

Tables Tables::stored_in(const Graph& graph) {
  if (!graph.metadata.contains(kTablesKey)) refuse_tables();
  try {
    const json all = parse_whole_json(graph.metadata.at(kTablesKey));
    if (all.at("format") != kTablesFormat)
      throw InputError("the codec's tables have format {}; upgrade bitflock to open it",
                       all.at("format").dump());
    Tables tables{all.at("medians"), parsed(all.at("channels")), all.at("bounds"),
                  parsed(all.at("scales"))};
    const bool has_scales = codec_kind(graph) != CodecKind::factorized;
    if (tables.medians.empty() || tables.medians.size() != tables.channels.size() ||
        !std::ranges::is_sorted(tables.bounds) ||
        (has_scales && tables.scales.size() != tables.bounds.size() + 1) ||
        std::ranges::min(tables.medians) < -(1 << 24) || std::ranges::max(tables.medians) > 1 << 24)
      refuse_tables();
    return tables;
  } catch (const json::exception&) {
    refuse_tables();
  }
}

std::string Tables::text() const {
  return json{{"format", kTablesFormat},
              {"medians", medians},
              {"channels", stored(channels)},
              {"bounds", bounds},
              {"scales", stored(scales)}}
      .dump();
}

const Table& Tables::for_scale(std::int32_t scale) const {
  return scales[std::ranges::upper_bound(bounds, scale) - bounds.begin()];
}

Graph with_tables(Graph graph) {
  graph.metadata[kTablesKey] = Tables::fitted_to(graph).text();
  return graph;
}

}  // namespace bitflock
