#include "bitflock/train/tied_codebooks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "bitflock/graph/codebooks.h"

namespace bitflock {

TiedCodebooks::TiedCodebooks(const Training& training)
    : student_(training.student.graph), tied_(training) {
  Names names;
  for (const Trainable& trainable : training.trainable) names.push_back(trainable.name);
  lookups_ = insert_lookups(tied_.student.graph, names);
  for (const Lookup& lookup : lookups_) {
    Trainable& own = *std::ranges::find(tied_.trainable, lookup.weights, &Trainable::name);
    // A step of the codewords moves a usual filter as far as it would have moved by itself.
    const at::Tensor gain = lookup.gain.empty()
                                ? at::tensor(1.0F)
                                : tied_.student.graph.initializers.at(lookup.gain).flatten().abs();
    const at::Tensor sizes = gain.clamp_min(std::max(gain.max().item<float>() * 1e-3F, 1e-15F));
    own = {lookup.codewords,
           own.decays,
           {(at::tensor(own.units) / sizes).median().item<float>()},
           own.rate_factor};
    if (lookup.gain.empty()) continue;
    const std::span<const float> units = elements<float>(sizes);
    tied_.trainable.push_back({lookup.gain, false, {units.begin(), units.end()}});
  }
}

Graph TiedCodebooks::student_with(const NamedTensors& learnt) const {
  Graph graph = student_;
  for (auto& [name, value] : graph.initializers) {
    if (learnt.contains(name)) value = learnt.at(name);
  }
  for (const Lookup& lookup : lookups_) {
    Codebook codebook = graph.codebooks.at(lookup.weights);
    const at::Tensor& codewords = learnt.at(lookup.codewords);
    codebook.codewords = fits_halves(codebook.codewords) ? rounded_to_halves(codewords) : codewords;
    codebook.gain = lookup.gain.empty() ? at::Tensor() : learnt.at(lookup.gain).flatten();
    set_codebook(graph, lookup.weights, std::move(codebook));
  }
  return graph;
}

}  // namespace bitflock
