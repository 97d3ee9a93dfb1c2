// Softmax(Q K') V, one head at a time, so that its scores never leave the cache. The backward pass
// computes them again.

#include <ATen/ops/empty.h>

#include "bitflock/exec/fused/ended_step.h"
#include "bitflock/kernels/matrix_product.h"

namespace bitflock {
namespace {

using kernels::Strided;

// [samples, heads, rows, columns], in any layout.
Strided head_of(const at::Tensor& heads, std::int64_t index) {
  const std::int64_t start =
      index / heads.size(1) * heads.stride(0) + index % heads.size(1) * heads.stride(1);
  return {heads.const_data_ptr<float>() + start, heads.size(2), heads.size(3), heads.stride(2),
          heads.stride(3)};
}

// With the heads of a token side by side, as the layers around attention have them.
class HeadResults {
 public:
  HeadResults(at::IntArrayRef sizes, at::ScalarType type)
      : all_(at::empty({sizes[0], sizes[2], sizes[1], sizes[3]}, type).transpose(1, 2)),
        room_(sizes[2] * sizes[3]) {}

  void set(std::int64_t index, const Strided& left, const Strided& right) {
    kernels::matrix_product(left, right, room_);
    const at::Tensor head = all_[index / all_.size(1)][index % all_.size(1)];
    kernels::write_rows(room_, HeldRows(Layout(head.sizes(), 1), head), 0);
  }
  [[nodiscard]] const at::Tensor& all() const { return all_; }

 private:
  at::Tensor all_;
  std::vector<float> room_;
};

struct Scores {
  Scores(std::int64_t queries, std::int64_t keys)
      : room(queries * keys + kernels::kBlockMargin),
        values(std::span(room).first(queries * keys)),
        matrix{room.data(), queries, keys, keys} {}

  std::vector<float> room;
  std::span<float> values;
  Strided matrix;
};

struct Attention {
  at::Tensor queries;
  at::Tensor keys;  // transposed
  at::Tensor values;
  float factor;

  [[nodiscard]] std::int64_t heads() const { return queries.size(0) * queries.size(1); }
  [[nodiscard]] Scores scores() const { return {queries.size(2), keys.size(3)}; }

  void weigh(std::int64_t head, Scores& weights) const {
    kernels::matrix_product(head_of(queries, head), head_of(keys, head), weights.values);
    kernels::softmax_rows(weights.values, keys.size(3), factor);
  }

  [[nodiscard]] at::Tensor forward() const {
    HeadResults results({queries.size(0), queries.size(1), queries.size(2), values.size(3)},
                        at::kFloat);
    Scores weights = scores();
    for (std::int64_t head = 0; head < heads(); ++head) {
      weigh(head, weights);
      results.set(head, weights.matrix, head_of(values, head));
    }
    return results.all();
  }

  [[nodiscard]] Tensors backward(const at::Tensor& incoming) const {
    const at::Tensor gradient = incoming.to(at::kFloat);
    HeadResults for_queries(queries.sizes(), incoming.scalar_type());
    HeadResults for_keys(keys.mT().sizes(), incoming.scalar_type());
    HeadResults for_values(values.sizes(), incoming.scalar_type());
    Scores weights = scores();
    Scores change = scores();
    for (std::int64_t head = 0; head < heads(); ++head) {
      weigh(head, weights);
      const Strided own = head_of(gradient, head);
      for_values.set(head, weights.matrix.transposed(), own);
      kernels::matrix_product(own, head_of(values, head).transposed(), change.values);
      kernels::softmax_rows_backward(change.values, weights.values.data(), keys.size(3), factor);
      for_queries.set(head, change.matrix, head_of(keys, head).transposed());
      for_keys.set(head, change.matrix.transposed(), head_of(queries, head));
    }
    return {for_queries.all(), for_keys.all().mT(), for_values.all()};
  }
};

// Its inputs are the queries, keys and values, and then what else its nodes read.
class AttentionStep : public Step {
 public:
  AttentionStep(Node fused, const std::vector<const Node*>& nodes, const Matcher& matcher)
      : Step(std::move(fused)), narrow_gradients_(Ending::bare(matcher).narrow_gradients) {
    for (const Node* part : nodes) plain_.push_back(plain_step(*part, matcher.runtime));
  }

  [[nodiscard]] std::vector<Value> run(Inputs inputs, const Packed* /*packed*/,
                                       Key key) const override {
    std::map<std::string, Value> known;
    for (std::size_t i = 0; i < inputs.size(); ++i) known[node().inputs[i]] = inputs[i];
    if (const std::optional<float> factor = factor_in(known); factor && suits(inputs))
      return {attend(inputs, *factor)};
    for (const auto& step : plain_) {
      std::vector<Value> own;
      for (const std::string& name : step->node().inputs) own.push_back(known.at(name));
      known[step->node().outputs[0]] = step->run(own, nullptr, key).front();
    }
    return {known.at(node().outputs[0])};
  }

 private:
  [[nodiscard]] bool suits(Inputs inputs) const {
    const std::int64_t rank = inputs[0].tensor.dim();
    const auto is_alike = [&](const Value& own) {
      return has_rows(own) && own.tensor.dim() == rank &&
             own.tensor.sizes().slice(0, rank - 2) == inputs[0].tensor.sizes().slice(0, rank - 2);
    };
    const std::int64_t axis = plain_[plain_.size() - 2]->node().integer("axis", -1);
    return (rank == 3 || rank == 4) && (axis == -1 || axis == rank - 1) &&
           std::ranges::all_of(inputs.first(3), is_alike) &&
           inputs[0].tensor.size(-1) == inputs[1].tensor.size(-2) &&
           inputs[1].tensor.size(-1) == inputs[2].tensor.size(-2);
  }

  [[nodiscard]] std::optional<float> factor_in(const std::map<std::string, Value>& known) const {
    float factor = 1;
    for (const auto& step : plain_) {
      if (!step->node().is_any_of({"Div", "Mul"})) continue;
      const at::Tensor number = known.at(step->node().inputs[1]).real();
      if (number.numel() != 1 || number.dim() > 3 || number.requires_grad()) return std::nullopt;
      factor *= step->node().op == "Mul" ? number.item<float>() : 1 / number.item<float>();
    }
    return factor;
  }

  [[nodiscard]] Value attend(Inputs inputs, float factor) const {
    const bool has_heads = inputs[0].tensor.dim() == 4;
    const auto with_heads = [=](const at::Tensor& own) {
      return has_heads ? own : own.unsqueeze(1);
    };
    const auto as_given = [=](const at::Tensor& own) { return has_heads ? own : own.squeeze(1); };
    const auto floats = [&](const Value& own) { return with_heads(own.widened().detach()); };
    const Attention attention{floats(inputs[0]), floats(inputs[1]), floats(inputs[2]), factor};
    const at::Tensor result = as_given(attention.forward());
    const Tensors sources = {inputs[0].tensor, inputs[1].tensor, inputs[2].tensor};
    const auto backward = [=](const at::Tensor& gradient, Wanted) {
      Tensors gradients = attention.backward(with_heads(gradient));
      for (at::Tensor& own : gradients) own = as_given(own);
      return gradients;
    };
    if (narrow_gradients_ != at::kBFloat16)
      return {with_backward(result.detach(), sources, backward)};
    return {.tensor = with_backward(carrier(result.sizes(), at::kBFloat16), sources, backward),
            .values = result};
  }

  Steps plain_;
  std::optional<at::ScalarType> narrow_gradients_;
};

}  // namespace

// It begins at its last node, since the values may be made after the scores. The steps of the
// earlier nodes are then left without a reader.
std::unique_ptr<const Step> fuse_attention(const Node& node, Matcher& matcher) {
  if (!matcher.runtime.device.is_cpu() || node.inputs.size() != 2) return nullptr;
  std::vector<const Node*> nodes = {&node};
  Names numbers;
  const auto take = [&](const std::string& tensor, std::initializer_list<std::string_view> ops) {
    const Node* maker = matcher.links.producer(tensor);
    const bool fits = maker != nullptr && maker->is_any_of(ops) &&
                      maker->inputs.size() == (maker->op == "Softmax" ? 1 : 2) &&
                      matcher.links.sole_reader(tensor) != nullptr &&
                      !matcher.absorbed.contains(maker);
    if (fits) nodes.insert(nodes.begin(), maker);
    return fits ? maker : nullptr;
  };
  const auto unscaled = [&](const std::string& tensor) {
    const Node* maker = matcher.links.producer(tensor);
    if (maker == nullptr || !maker->has_input(1) ||
        matcher.flow.has_values_of_input(maker->inputs[1]) ||
        take(tensor, {"Div", "Mul"}) == nullptr)
      return tensor;
    numbers.push_back(maker->inputs[1]);
    return maker->inputs[0];
  };
  const Node* softmax = take(node.inputs[0], {"Softmax"});
  const Node* scores =
      softmax != nullptr ? take(unscaled(softmax->inputs[0]), {"MatMul"}) : nullptr;
  if (scores == nullptr || !matcher.flow.varies(scores->inputs[1]) ||
      !matcher.flow.varies(node.inputs[1]))
    return nullptr;
  Node fused{"Attention",
             node.label(),
             {unscaled(scores->inputs[0]), unscaled(scores->inputs[1]), node.inputs[1]},
             node.outputs};
  fused.inputs.insert(fused.inputs.end(), numbers.begin(), numbers.end());
  return std::make_unique<AttentionStep>(fused, nodes, matcher);
}

}  // namespace bitflock
