// RNN, GRU and LSTM, which read text and clips.

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

// One direction of a recurrent node.
class Cell {
 public:
  Cell(Call call, std::int64_t direction, const Names& usual_activations)
      : node_(call.node), recurrence_(call[2][direction].t()) {
    const at::Tensor biases =
        call[3].defined() ? call[3][direction] : call[2].new_zeros({2 * call[2].size(1)});
    input_bias = biases.chunk(2)[0];
    bias_ = biases.chunk(2)[1];
    if (call[7].defined()) peepholes_ = call[7][direction].chunk(3);
    // The lists of parameters have entries only for the activations that take them.
    const auto names = node_.attribute<Names>("activations", Names{});
    std::map<std::string, std::size_t> taken;
    std::vector<Node> all;
    for (const std::string& name : names.empty() ? usual_activations : names) {
      Node& activation = all.emplace_back(Node{name, node_.label(), {}, {""}});
      const auto take = [&](const std::string& key) {
        const auto given =
            node_.attribute<std::vector<float>>("activation_" + key, std::vector<float>{});
        if (taken[key] < given.size()) activation.attributes[key] = given[taken[key]++];
      };
      TORCH_CHECK(has_trait(activation, kUnary), "its activation '", name, "' is not supported");
      if (activation.is_any_of({"Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"}))
        take("alpha");
      if (name == "HardSigmoid") take("beta");
    }
    const std::size_t count = usual_activations.size();
    for (std::size_t i = 0; i < count; ++i)
      activations_.push_back(all.at(all.size() > count ? direction * count + i : i));
  }

  // From the input's share of the gates, and the states, to the next states.
  [[nodiscard]] Tensors plain(const at::Tensor& input, const Tensors& states) const {
    return {gate(0, input + states[0].mm(recurrence_) + bias_)};
  }

  [[nodiscard]] Tensors gated(const at::Tensor& input, const Tensors& states) const {
    const Tensors given = input.chunk(3, 1);
    const Tensors own = (states[0].mm(recurrence_) + bias_).chunk(3, 1);
    const at::Tensor update = gate(0, given[0] + own[0]);
    const at::Tensor reset = gate(0, given[1] + own[1]);
    const at::Tensor recalled =
        node_.integer("linear_before_reset", 0) != 0
            ? reset * own[2]
            : (reset * states[0]).mm(recurrence_.chunk(3, 1)[2]) + bias_.chunk(3)[2];
    return {(1 - update) * gate(1, given[2] + recalled) + update * states[0]};
  }

  [[nodiscard]] Tensors with_memory(const at::Tensor& input, const Tensors& states) const {
    const Tensors sums = (input + states[0].mm(recurrence_) + bias_).chunk(4, 1);
    const auto peeping = [&](std::size_t index, const at::Tensor& memory) {
      return gate(0, peepholes_.empty() ? sums[index] : sums[index] + peepholes_[index] * memory);
    };
    const at::Tensor admitted = peeping(0, states[1]);
    const at::Tensor kept =
        node_.integer("input_forget", 0) != 0 ? 1 - admitted : peeping(2, states[1]);
    const at::Tensor memory = kept * states[1] + admitted * gate(1, sums[3]);
    return {peeping(1, memory) * activated(2, memory), memory};
  }

  at::Tensor input_bias;

 private:
  [[nodiscard]] at::Tensor activated(std::size_t which, const at::Tensor& values) const {
    return run_node({activations_[which], Tensors{values}}).front();
  }
  [[nodiscard]] at::Tensor gate(std::size_t which, const at::Tensor& sums) const {
    const auto bound = node_.attribute<float>("clip", 0);
    return activated(which, bound > 0 ? sums.clamp(-bound, bound) : sums);
  }

  const Node& node_;
  at::Tensor recurrence_;
  at::Tensor bias_;
  Tensors peepholes_;
  std::vector<Node> activations_;
};

Tensors unroll(Call call, Tensors (Cell::*advance)(const at::Tensor&, const Tensors&) const,
               std::size_t state_count, const Names& usual_activations) {
  const bool batch_first = call.node.integer("layout", 0) != 0;
  const auto turned = [&](const at::Tensor& values) {
    return batch_first ? values.transpose(0, 1) : values;
  };
  const at::Tensor steps = turned(call[0]);
  const std::int64_t length = steps.size(0);
  std::vector<Tensors> results(1 + state_count);  // each for every direction
  for (std::int64_t direction = 0; direction < call[1].size(0); ++direction) {
    const Cell cell(call, direction, usual_activations);
    const bool backwards =
        direction == 1 || call.node.attribute<std::string>("direction", "") == "reverse";
    const Tensors inputs = (steps.matmul(call[1][direction].t()) + cell.input_bias).unbind();
    Tensors states;
    for (std::size_t i = 0; i < state_count; ++i)
      states.push_back(call[5 + i].defined() ? turned(call[5 + i])[direction]
                                             : steps.new_zeros({steps.size(1), call[2].size(2)}));
    Tensors outputs(length);
    for (std::int64_t done = 0; done < length; ++done) {
      const std::int64_t time = backwards ? length - 1 - done : done;
      Tensors next = (cell.*advance)(inputs[time], states);
      outputs[time] = next[0];
      if (call[4].defined()) {  // past its own length, a sample keeps its states and gives zeros
        const at::Tensor goes_on = (call[4] > time).unsqueeze(1);
        outputs[time] = next[0] * goes_on;
        for (std::size_t i = 0; i < state_count; ++i)
          next[i] = at::where(goes_on, next[i], states[i]);
      }
      states = next;
    }
    results[0].push_back(at::stack(outputs));
    for (std::size_t i = 0; i < state_count; ++i) results[1 + i].push_back(states[i]);
  }
  const at::Tensor all = at::stack(results[0], 1);
  Tensors outputs = {batch_first ? all.movedim(2, 0) : all};
  for (std::size_t i = 1; i < results.size(); ++i) outputs.push_back(turned(at::stack(results[i])));
  return outputs;
}

}  // namespace

// Their third input, which trains as a bias does, is the recurrent weights.
std::vector<Operator> recurrent_operators() {
  return {
      {"GRU", 3, [](Call call) { return unroll(call, &Cell::gated, 1, {"Sigmoid", "Tanh"}); },
       kHasWeights | kHasBias, 2},
      {"LSTM", 3,
       [](Call call) { return unroll(call, &Cell::with_memory, 2, {"Sigmoid", "Tanh", "Tanh"}); },
       kHasWeights | kHasBias, 3},
      {"RNN", 3, [](Call call) { return unroll(call, &Cell::plain, 1, {"Tanh"}); },
       kHasWeights | kHasBias, 2},
  };
}

}  // namespace bitflock
