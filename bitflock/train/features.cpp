#include "bitflock/train/features.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/device/gpu.h"
#include "bitflock/exec/autograd.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

// LibTorch's own loss would give a map's gradient with its channels outermost.
at::Tensor squared_error(const at::Tensor& values, const at::Tensor& targets) {
  const at::Tensor errors = values.detach() - targets;
  return with_backward(
      errors.square().sum(), {values},
      [errors](const at::Tensor& gradient, Wanted) { return Tensors{errors.mul_(gradient * 2)}; });
}

}  // namespace

Features Features::shared_by(const Graph& student, const Graph& teacher) {
  // Each is widened to float and kept until the backward pass.
  constexpr std::size_t kMost = 8;
  const Links students(student);
  const Links teachers(teacher);
  const TensorSet inner = before_layers(teacher);
  const auto is_inner = [&](const std::string& name) { return inner.contains(name); };
  Features all;
  for (const Node& node : teacher.nodes) {
    // From here on, the two may have their rows in different orders.
    if (has_trait(node, kPicks) && is_inner(node.inputs[0])) break;
    if (!node.is_any_of({"Add", "Concat"}) || std::ranges::count_if(node.inputs, is_inner) < 2)
      continue;
    const Node* next = teachers.sole_reader(node.outputs[0]);
    const std::string& name =
        (next != nullptr && has_trait(*next, kRectifier) ? *next : node).outputs[0];
    if (students.producer(name) == nullptr) continue;
    // Asking for what lies before a quantizer would keep its step from being fused.
    const Node* reader = students.sole_reader(name);
    all.of_student.push_back(reader != nullptr && reader->op == kQuantizer ? reader->outputs[0]
                                                                           : name);
    all.of_teacher.push_back(name);
  }
  Features spread;
  const std::size_t count = std::min(kMost, all.of_student.size());
  for (std::size_t i = 1; i <= count; ++i) {
    spread.of_student.push_back(all.of_student[i * all.of_student.size() / count - 1]);
    spread.of_teacher.push_back(all.of_teacher[i * all.of_student.size() / count - 1]);
  }
  return spread;
}

void keep_channels(at::Tensor& tensor, const std::string& name, const KeptChannels& kept) {
  const auto found = kept.find(name);
  if (found == kept.end()) return;
  const auto& [axis, places] = found->second;
  // Maps keep their channels last in memory.
  tensor = tensor.movedim(axis, -1)
               .index_select(-1, to_device(int_tensor(places), tensor.device()))
               .movedim(-1, axis);
}

at::Tensor relative_error(std::span<const at::Tensor> tensors,
                          std::span<const at::Tensor> teachers) {
  constexpr double kSilent = 1e-12;
  at::Tensor loss = at::scalar_tensor(0, tensors[0].device());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].is_floating_point() || tensors[i].sizes() != teachers[i].sizes()) continue;
    const at::Tensor power = teachers[i].square().sum() + kSilent * teachers[i].numel();
    loss = loss + squared_error(tensors[i], teachers[i]) / power * tensors[i].size(0);
  }
  return loss / static_cast<double>(tensors.size());
}

}  // namespace bitflock
