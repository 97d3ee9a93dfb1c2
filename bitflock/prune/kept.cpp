#include "bitflock/prune/kept.h"

#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

constexpr std::string_view kKeptPrefix = "kept channels/";

}  // namespace

KeptChannels take_kept(Graph& graph) {
  KeptChannels kept;
  for (const auto& [name, values] : graph.initializers) {
    if (name.starts_with(kKeptPrefix))
      kept[name.substr(kKeptPrefix.size())] = {to_ints(values)[0], to_ints(values.slice(0, 1))};
  }
  std::erase_if(graph.initializers,
                [](const auto& entry) { return entry.first.starts_with(kKeptPrefix); });
  return kept;
}

Graph with_kept(Graph graph, const KeptChannels& kept) {
  for (const auto& [tensor, own] : kept) {
    Ints values = own.second;
    values.insert(values.begin(), own.first);
    graph.initializers[std::string(kKeptPrefix) + tensor] = int_tensor(values);
  }
  return graph;
}

KeptChannels narrowed(KeptChannels kept, const Couplings& couplings, const Sizes& sizes,
                      const std::vector<bool>& gone) {
  for (const auto& [tensor, lanes] : couplings.activations) {
    Ints places = places_in(lanes, gone);
    if (places.size() == lanes.units.size()) continue;
    if (const auto earlier = kept.find(tensor); earlier != kept.end()) {
      for (std::int64_t& place : places) place = earlier->second.second[place];
    }
    kept[tensor] = {lanes.axis - std::ssize(sizes[tensor]), places};
  }
  return kept;
}

}  // namespace bitflock
