#include "bitflock/quant/activation_cache.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "bitflock/exec/flow.h"
#include "bitflock/quant/insert.h"

namespace bitflock {
namespace {

constexpr std::int64_t kBatch = 32;

// Inner tensors need not have a row for each sample, so a slice must run in one piece.
TrainingBatches batches_for(const Model& model, const PlainSlices& slices) {
  const Batching batching = model.runtime.batching;
  const std::int64_t slice =
      batching.all_at_once ? std::min(slices.slice_size, kBatch / 4) : batching.baked;
  return {slices.samples,
          slices.how,
          {},
          Key(0).with(Purpose::subset),
          std::max(slice, kBatch / slice * slice),
          slice};
}

Feeds piece_of(const Model& model, const Slice& slice) {
  Feeds feeds = feeds_for(model.graph, slice.inputs);
  const Batching batching = model.runtime.batching;
  for (const Port& port : model.graph.inputs) {
    if (batching.all_at_once || !feeds.contains(port.name)) continue;
    at::Tensor& feed = feeds[port.name];
    const at::Tensor rows =
        at::arange(batching.baked, feed.options().dtype(at::kLong)).remainder(slice.size());
    feed = has_batch_axis(model.graph, port) ? feed.index_select(0, rows) : feed[0];
  }
  return feeds;
}

Model as_far_as(Model model, const Names& ends) {
  model.graph.outputs.clear();
  for (const std::string& name : ends) model.graph.outputs.push_back({name});
  prune(model.graph);
  if (!model.runtime.batching.all_at_once) model.runtime.batching = {};
  return model;
}

Ints slice_counts(const TrainingBatches& batches) {
  Ints counts;
  for (std::int64_t step = 0; step < batches.steps_per_epoch(); ++step)
    counts.push_back(batches.slicing(step).count());
  return counts;
}

}  // namespace

ActivationCache::Part::Part(const Model& model, ThreadPool& threads)
    : executor_(model.graph, model.runtime), parameters_(executor_.prepare(threads)) {}

ActivationCache::ActivationCache(const Model& exact, const Names& ends, const PlainSlices& slices,
                                 Fleet& fleet)
    : exact_(as_far_as(exact, ends)),
      fleet_(fleet),
      batches_(batches_for(exact, slices)),
      fronts_(fleet, slice_counts(batches_), [&](std::int64_t batch, std::int64_t slice) {
        const Feeds feeds = piece_of(exact, batches_.load(batch, slice).to(fleet.device()));
        return Front{feeds, feeds, {}, Key(0).with(Purpose::probe).with(batch).with(slice)};
      }) {}

Names ActivationCache::crossing(std::size_t place) const {
  const Flow flow(graph());
  const Names ends = graph().output_names();
  TensorSet needed(ends.begin(), ends.end());
  for (std::size_t i = place; i < end(); ++i)
    needed.insert(graph().nodes[i].inputs.begin(), graph().nodes[i].inputs.end());
  Names made;
  for (const Port& input : graph().inputs) made.push_back(input.name);
  for (std::size_t i = 0; i < place; ++i)
    made.insert(made.end(), graph().nodes[i].outputs.begin(), graph().nodes[i].outputs.end());
  std::erase_if(
      made, [&](const std::string& name) { return !needed.contains(name) || !flow.varies(name); });
  return made;
}

Names ActivationCache::made_between(std::size_t begin, std::size_t end) const {
  const Names before = crossing(begin);
  Names made = crossing(end);
  std::erase_if(made,
                [&](const std::string& name) { return std::ranges::count(before, name) > 0; });
  return made;
}

Model ActivationCache::part(const Graph& model, std::size_t place, const Names& wanted) const {
  return {part_between(model, crossing(place), wanted), exact_.runtime};
}

void ActivationCache::advance_exact(std::size_t place) {
  advance(graph(), &Front::exact, exact_place_, place);
}

void ActivationCache::advance_rounded(const Graph& twin, std::size_t place) {
  advance(twin, &Front::rounded, rounded_place_, place);
}

// A front holds a tensor as its quantizer left it. The next part rounds it again, to no effect.
void ActivationCache::advance(const Graph& model, Feeds Front::* side, std::size_t& from,
                              std::size_t to) {
  const Names made = made_between(from, to);
  const Names kept = crossing(to);
  std::optional<Part> stretch;
  if (!made.empty())
    stretch.emplace(part(model, from, quantized_names(model, made)), fleet_.threads());
  fronts_.update([&](Front& front) {
    Feeds& feeds = front.*side;
    const Tensors results = stretch ? (*stretch)(feeds) : Tensors{};
    for (std::size_t i = 0; i < made.size(); ++i) feeds[made[i]] = results[i];
    std::erase_if(feeds,
                  [&](const auto& feed) { return std::ranges::count(kept, feed.first) == 0; });
  });
  from = to;
}

double power_between(const Tensors& tensors, const Tensors& others) {
  double power = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i)
    power += (others.empty() ? tensors[i] : tensors[i] - others[i])
                 .to(at::kDouble)
                 .square()
                 .sum()
                 .item<double>();
  return power;
}

Names quantized_names(const Graph& graph, Names tensors) {
  const Links links(graph);
  for (std::string& tensor : tensors) {
    const Node* quantizer = quantizer_of(links, tensor);
    if (quantizer != nullptr && links.readers(tensor).size() == 1) tensor = quantizer->outputs[0];
  }
  return tensors;
}

}  // namespace bitflock
