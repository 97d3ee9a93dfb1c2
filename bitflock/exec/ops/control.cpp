// Operators that run other graphs, and the sequences that those build.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

// A loop that never ends would hang its worker.
constexpr std::int64_t kMostIterations = 1000000;

void delete_items(void* items) { delete static_cast<Tensors*>(items); }

// A sequence travels between steps as an empty tensor that owns its items.
at::Tensor sequence_of(Tensors items) {
  auto* owned = new Tensors(std::move(items));
  return at::for_blob(owned, {0}).context(owned, delete_items).options(at::kByte).make_tensor();
}

Tensors items_of(const at::Tensor& sequence) {
  const auto* items = sequence.storage().data_ptr().cast_context<Tensors>(delete_items);
  TORCH_CHECK(items != nullptr, "its input is no sequence");
  return *items;
}

Tensors run_body(Call call, const char* key, const Tensors& inputs) {
  const auto body = call.node.attribute<Body>(key);
  TORCH_CHECK(inputs.size() == body->inputs.size(), "its inputs do not fit its body");
  std::map<std::string, at::Tensor> values = body->initializers;
  const Names& captures = call.node.captures;
  for (std::size_t i = 0; i < captures.size(); ++i)
    values[captures[i]] = call[call.inputs.size() - captures.size() + i];
  for (std::size_t i = 0; i < inputs.size(); ++i) values[body->inputs[i].name] = inputs[i];
  const auto named = [&](const Names& names) {
    Tensors tensors;
    for (const std::string& name : names)
      tensors.push_back(name.empty() ? at::Tensor() : values[name]);
    return tensors;
  };
  for (const Node& node : body->nodes) {
    const Tensors outputs = run_node({node, named(node.inputs)});
    for (std::size_t i = 0; i < std::min(outputs.size(), node.outputs.size()); ++i)
      values[node.outputs[i]] = outputs[i];
  }
  return named(body->output_names());
}

Tensors branch(Call call) {
  return run_body(call, call[0].item<bool>() ? "then_branch" : "else_branch", {});
}

Tensors loop(Call call) {
  const std::size_t own = call.inputs.size() - call.node.captures.size();
  const std::size_t outputs = call.node.attribute<Body>("body")->outputs.size();
  TORCH_CHECK(own >= 2 && outputs + 1 >= own, "its inputs do not fit its body");
  Tensors carried(call.inputs.begin() + 1, call.inputs.begin() + own);  // the condition comes first
  if (!call[1].defined()) carried[0] = at::scalar_tensor(true, at::kBool);
  std::vector<Tensors> scanned(outputs - carried.size());
  const std::int64_t most = call[0].defined() ? call[0].item<std::int64_t>() : INT64_MAX;
  for (std::int64_t round = 0; round < most && carried[0].item<bool>(); ++round) {
    TORCH_CHECK(round < kMostIterations, "it is still running after ", kMostIterations,
                " iterations");
    Tensors inputs = {at::scalar_tensor(round, at::kLong)};
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    const Tensors results = run_body(call, "body", inputs);
    std::copy_n(results.begin(), carried.size(), carried.begin());
    for (std::size_t i = 0; i < scanned.size(); ++i)
      scanned[i].push_back(results[carried.size() + i]);
  }
  carried.erase(carried.begin());
  for (const Tensors& rows : scanned)
    carried.push_back(rows.empty() ? at::empty({0}) : at::stack(on_one_device(rows)));
  return carried;
}

std::int64_t position_in(const Tensors& items, const at::Tensor& given) {
  const auto position = given.item<std::int64_t>();
  TORCH_CHECK(std::abs(position) <= std::ssize(items), "its position lies outside the sequence");
  return position < 0 ? position + std::ssize(items) : position;
}

Tensors sequence_insert(Call call) {
  Tensors items = items_of(call[0]);
  items.insert(call[2].defined() ? items.begin() + position_in(items, call[2]) : items.end(),
               call[1]);
  return {sequence_of(items)};
}

Tensors sequence_at(Call call) {
  const Tensors items = items_of(call[0]);
  return {items.at(position_in(items, call[1]))};
}

Tensors split_to_sequence(Call call) {
  const std::int64_t axis = call.node.integer("axis", 0);
  if (!call[1].defined())
    return {sequence_of(call.node.integer("keepdims", 1) != 0 ? call[0].split(1, axis)
                                                              : call[0].unbind(axis))};
  return {sequence_of(call[1].dim() == 0 ? call[0].split(call[1].item<std::int64_t>(), axis)
                                         : call[0].split_with_sizes(to_ints(call[1]), axis))};
}

Tensors concat_from_sequence(Call call) {
  const auto axis = call.node.attribute<std::int64_t>("axis");
  const Tensors items = on_one_device(items_of(call[0]));
  return {call.node.integer("new_axis", 0) != 0 ? at::stack(items, axis) : at::cat(items, axis)};
}

Tensors sequence_construct(Call call) {
  return {sequence_of({call.inputs.begin(), call.inputs.end()})};
}

}  // namespace

std::vector<Operator> control_operators() {
  return {
      {"ConcatFromSequence", 1, concat_from_sequence, kOnHost},
      {"If", 1, branch, kOnHost, kAnyNumber},
      {"Loop", 0, loop, kOnHost, kAnyNumber},
      {"SequenceAt", 2, sequence_at, kOnHost},
      {"SequenceConstruct", 1, sequence_construct, kOnHost},
      {"SequenceEmpty", 0, sequence_construct, kOnHost},
      {"SequenceInsert", 2, sequence_insert, kOnHost},
      {"SplitToSequence", 1, split_to_sequence, kTakesNumbers},
  };
}

}  // namespace bitflock
