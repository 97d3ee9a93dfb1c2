// Exporters fold the input's size into shapes and grids. The graph is run at both sizes, node by
// node, and each such constant is rewritten where the two runs part.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "bitflock/exec/flow.h"
#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

[[noreturn]] void refuse_resizing(const Node& node) {
  throw InputError("node '{}' ({}) holds values that fit only the exported size", node.label(),
                   node.op);
}

// Carries a straight line on along one axis. Undefined unless it counts cells or pixels: a learnt
// table does not, and shares of the input would have to change their step.
at::Tensor extended(const at::Tensor& values, std::int64_t axis, std::int64_t size) {
  if (values.size(axis) == size) return values;
  if (values.size(axis) < 2) return {};
  const at::Tensor rows = values.movedim(axis, -1).to(at::kDouble);
  const at::Tensor first = rows.narrow(-1, 0, 1);
  const at::Tensor step = rows.narrow(-1, 1, 1) - first;
  const auto line = [&](std::int64_t count) {
    return first + step * at::arange(count, at::kDouble);
  };
  const auto largest = rows.abs().max().item<double>();
  if (!line(rows.size(-1)).equal(rows) || (largest > 0 && largest < 1) ||
      (step.ne(0) & step.abs().lt(1)).any().item<bool>())
    return {};
  return line(size).movedim(-1, axis).to(values.scalar_type()).contiguous();
}

class InputResizer {
 public:
  explicit InputResizer(Graph& graph) : graph_(graph), builder_(graph) {}

  void feed(const std::string& name, const at::Tensor& before, const at::Tensor& after) {
    values_[name] = {before, after};
  }
  void set_image(Ints before, Ints after) { image_ = {std::move(before), std::move(after)}; }

  void run() {
    const Flow flow(graph_);
    const TensorSet inner = before_layers(graph_);
    std::map<std::string, std::size_t> readers;
    for (const Port& output : graph_.outputs) ++readers[output.name];
    for (const Node& node : graph_.nodes) {
      for (const std::string& input : node.inputs) ++readers[input];
    }
    for (Node& node : graph_.nodes) {
      const Names inputs = node.inputs;
      try {
        if (flow.follows_layer(node.outputs[0]) && !inner.contains(node.outputs[0]))
          rewrite_sides(node);
        take(node);
      } catch (const InputError&) {
        // It may need operators that only its runtime has, or boxes that a blank image lacks.
        if (!flow.in_postprocessing(node)) throw;
      }
      for (const std::string& input : inputs) {
        if (--readers[input] == 0) values_.erase(input);
      }
    }
    for (Port& output : graph_.outputs) declare(output);
  }

 private:
  struct Twins {
    at::Tensor before;
    at::Tensor after;
  };
  // So many copies of a grid, one after the other.
  struct Stretch {
    std::int64_t copies;
    Ints grid;
  };

  [[nodiscard]] Tensors inputs_of(const Node& node, at::Tensor Twins::* run) const {
    Tensors inputs;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const auto found = values_.find(node.inputs[i]);
      inputs.push_back(found != values_.end() ? found->second.*run : graph_.constant(node, i));
      if (node.has_input(i) && !inputs.back().defined()) refuse_resizing(node);
    }
    return inputs;
  }

  void take(Node& node) {
    if (!is_supported(node.op)) refuse_resizing(node);
    const Tensors before = run_node({node, inputs_of(node, &Twins::before)});
    for (const std::string& input : Names(node.inputs)) {
      if (!values_.contains(input)) continue;
      rewrite(node, values_.at(input), before[0]);
      break;
    }
    const Tensors after = run_node({node, inputs_of(node, &Twins::after)});
    for (std::size_t i = 0; i < std::min(after.size(), node.outputs.size()); ++i)
      values_[node.outputs[i]] = {before[i], after[i]};
    take_note(node, {before[0], after[0]});
  }

  void take_note(const Node& node, const Twins& result) {
    if (result.before.dim() == 4 && (has_trait(node, kConvolves | kPools) || node.op == "Resize")) {
      const Ints grid = result.before.sizes().slice(2).vec();
      grids_.try_emplace(grid, result.after.sizes().slice(2).vec());
      counts_.try_emplace(grid[0] * grid[1], std::vector<Stretch>{{1, grid}});
    }
    // A sum over a map is then divided by a count that cannot be told from other numbers.
    if (node.op == "ReduceSum" && result.before.sizes() == result.after.sizes() &&
        values_.contains(node.inputs[0]) &&
        values_.at(node.inputs[0]).before.sizes() != values_.at(node.inputs[0]).after.sizes())
      refuse_resizing(node);
    if (node.op != "Concat") return;
    const std::int64_t axis = node.integer("axis", 0);
    if (result.before.size(axis) == result.after.size(axis)) return;
    std::vector<Stretch> all;
    for (const at::Tensor& part : inputs_of(node, &Twins::before)) {
      if (!counts_.contains(part.size(axis))) return;
      std::ranges::copy(counts_.at(part.size(axis)), std::back_inserter(all));
    }
    counts_[result.before.size(axis)] = all;
  }

  void set(Node& node, std::size_t input, const at::Tensor& value) {
    const at::Tensor old = graph_.constant(node, input);
    if (!old.equal(value)) node.inputs[input] = builder_.constant(node.inputs[input], value);
  }

  void rewrite(Node& node, const Twins& input, const at::Tensor& result) {
    if (node.is_any_of({"Resize", "Expand"})) rewrite_target(node, input);
    if (input.before.sizes() == input.after.sizes()) return;
    if (has_trait(node, kBinary) || node.is_any_of({"Concat", "Where"})) rewrite_grids(node, input);
    if (has_trait(node, kPools) && input.before.dim() == 4 &&
        input.before.sizes().slice(2) == node.attribute<Ints>("kernel_shape", Ints{}) &&
        result.size(2) * result.size(3) == 1)
      node.attributes["kernel_shape"] = input.after.sizes().slice(2).vec();
    const at::Tensor second = graph_.constant(node, 1);
    if (!second.defined()) return;
    if (node.op == "Reshape") rewrite_shape(node, input, result.sizes().vec());
    if (node.op == "Slice") rewrite_bounds(node, input);
    if (!node.is_any_of({"Gather", "Split", "TopK"})) return;
    const std::int64_t axis = node.integer("axis", node.op == "TopK" ? -1 : 0);
    if (input.before.size(axis) == input.after.size(axis)) return;
    Ints sizes = to_ints(second);
    if (node.op == "Gather" && sizes.size() > 1) refuse_resizing(node);
    if (node.op == "Gather") return;
    for (std::int64_t& size : sizes) {
      if (node.op == "Split") size = recounted(node, size);
      if (node.op == "TopK") size = most_ = std::min({size, input.after.size(axis), most_});
    }
    set(node, 1, int_tensor(sizes));
  }

  [[nodiscard]] std::int64_t recounted(const Node& node, std::int64_t count) const {
    if (!counts_.contains(count)) refuse_resizing(node);
    std::int64_t total = 0;
    for (const auto& [copies, grid] : counts_.at(count))
      total += copies * c10::multiply_integers(grids_.at(grid));
    return total;
  }

  // Boxes are divided by the input's sides, or clipped to them.
  void rewrite_sides(Node& node) {
    if (!node.is_any_of({"Clip", "Div", "Mul"})) return;
    const std::size_t input = node.op == "Clip" ? 2 : 1;
    const at::Tensor old = graph_.constant(node, input);
    if (!old.defined() || old.dtype() != at::kFloat || old.numel() > 4) return;
    const auto& [before, after] = image_;
    const at::Tensor values = old.contiguous().clone();
    for (std::int64_t i = 0; i < old.numel(); ++i) {
      float& value = values.data_ptr<float>()[i];
      const auto as_factor = [&](std::int64_t side) {
        return node.op == "Mul" ? 1 / static_cast<float>(side) : static_cast<float>(side);
      };
      const auto side_of = [&](const Ints& sides) {
        return old.numel() == 1 ? std::ranges::max(sides) : sides[1 - i % 2];
      };
      if (value != as_factor(side_of(before))) return;
      value = as_factor(side_of(after));
    }
    set(node, input, values);
  }

  void rewrite_target(Node& node, const Twins& input) {
    const std::size_t place = node.op == "Resize" ? 3 : 1;
    Ints sizes = to_ints(graph_.constant(node, place));
    const auto rank = std::min<std::int64_t>(std::ssize(sizes), input.before.dim());
    if (rank < 2) return;
    const Ints grid(sizes.end() - 2, sizes.end());
    for (std::int64_t axis = -rank; axis < 0; ++axis) {
      std::int64_t& size = sizes.end()[axis];
      if (axis >= -2 && grids_.contains(grid) && input.before.dim() == 4) {
        size = grids_.at(grid)[axis + 2];
      } else if (axis >= -2 && node.op == "Resize") {
        size = size * image_.second[axis + 2] / image_.first[axis + 2];
      } else if (size == input.before.size(axis) && size > 1) {
        size = input.after.size(axis);
      }
    }
    set(node, place, int_tensor(sizes));
  }

  void rewrite_bounds(Node& node, const Twins& input) {
    constexpr std::int64_t kMargin = 3;  // such a bound goes by the edge, not by the size
    for (const std::size_t place : {1, 2}) {
      Ints bounds = to_ints(graph_.constant(node, place));
      const Ints axes =
          node.has_input(3) ? to_ints(graph_.constant(node, 3)) : counting(bounds.size());
      for (std::size_t i = 0; i < std::min(bounds.size(), axes.size()); ++i) {
        const std::int64_t before = input.before.size(axes[i]);
        const std::int64_t after = input.after.size(axes[i]);
        if (before == after) continue;
        if (bounds[i] >= before) {
          bounds[i] = bounds[i] == before ? after : std::max(bounds[i], after);
        } else if (bounds[i] > kMargin) {
          bounds[i] = recounted(node, bounds[i]);
        }
      }
      if (!bounds.empty()) set(node, place, int_tensor(bounds));
    }
  }

  // Some axes of a Reshape's result, which are to hold so many elements.
  void refit(const Node& node, std::span<std::int64_t> sizes, std::int64_t count) const {
    const std::int64_t before = c10::multiply_integers(sizes);
    for (std::size_t i = 0; i + 1 < sizes.size(); ++i) {
      const auto grid = grids_.find({sizes[i], sizes[i + 1]});
      if (grid == grids_.end() ||
          before / (sizes[i] * sizes[i + 1]) * c10::multiply_integers(grid->second) != count)
        continue;
      std::ranges::copy(grid->second, &sizes[i]);
      return;
    }
    std::int64_t& largest = *std::ranges::max_element(sizes);
    // Of several axes, nothing says which counts windows and which is a window's size.
    if (largest != before) refuse_resizing(node);
    largest = count;
  }

  // The axes fall into groups that hold as many elements in the input as in the result.
  void rewrite_shape(Node& node, const Twins& input, Ints sizes) {
    if (input.before.numel() == 0) return;
    const at::IntArrayRef before = input.before.sizes();
    for (std::size_t from = 0, to = 0; from < before.size() && to < sizes.size();) {
      const std::size_t first_from = from;
      const std::size_t first = to;
      std::int64_t given = before[from++];
      for (std::int64_t taken = sizes[to++]; given != taken;)
        given < taken ? given *= before[from++] : taken *= sizes[to++];
      const at::IntArrayRef old = before.slice(first_from, from - first_from);
      const at::IntArrayRef now = input.after.sizes().slice(first_from, from - first_from);
      if (old == now) continue;
      refit(node, std::span(sizes).subspan(first, to - first), c10::multiply_integers(now));
      if (const Ints grid(old.end() - std::min<std::size_t>(old.size(), 2), old.end());
          grids_.contains(grid))
        counts_.try_emplace(given, std::vector<Stretch>{{given / (grid[0] * grid[1]), grid}});
    }
    for (std::size_t i = 0; const std::int64_t size : to_ints(graph_.constant(node, 1))) {
      if (size <= 0) sizes[i] = size;
      ++i;
    }
    set(node, 1, int_tensor(sizes));
  }

  // An axis that runs over the cells of several grids.
  [[nodiscard]] at::Tensor regridded(const at::Tensor& values, std::int64_t axis) const {
    Tensors parts;
    std::int64_t first = 0;
    for (const auto& [copies, grid] : counts_.at(values.size(axis))) {
      const std::int64_t count = copies * grid[0] * grid[1];
      at::Tensor part = values.movedim(axis, -1)
                            .narrow(-1, first, count)
                            .unflatten(-1, {copies, grid[0], grid[1]});
      first += count;
      for (const std::int64_t side : {-2, -1})
        part = part.defined() ? extended(part, side, grids_.at(grid)[side + 2]) : part;
      if (!part.defined()) return {};
      parts.push_back(part.flatten(-3));
    }
    return at::cat(parts, -1).movedim(-1, axis).contiguous();
  }

  void rewrite_grids(Node& node, const Twins& input) {
    for (std::size_t place = 0; place < node.inputs.size(); ++place) {
      at::Tensor values = graph_.constant(node, place);
      if (!values.defined()) continue;
      for (std::int64_t axis = -std::min(values.dim(), input.before.dim()); axis < 0; ++axis) {
        const std::int64_t size = values.size(axis);
        const std::int64_t wanted = input.after.size(axis);
        if (size == 1 || size != input.before.size(axis) || size == wanted) continue;
        const bool is_flat = input.before.dim() < 4 || axis == -1;
        values = is_flat && counts_.contains(size) && recounted(node, size) == wanted
                     ? regridded(values, axis)
                     : extended(values, axis, wanted);
        if (!values.defined()) refuse_resizing(node);
      }
      set(node, place, values);
    }
  }

  void declare(Port& output) const {
    const auto found = values_.find(output.name);
    if (found == values_.end() || !output.shape ||
        std::ssize(*output.shape) != found->second.after.dim())
      return;
    for (std::int64_t axis = 0; Dimension& declared : *output.shape) {
      if (declared.size == found->second.before.size(axis))
        declared.size = found->second.after.size(axis);
      ++axis;
    }
  }

  Graph& graph_;
  Builder builder_;
  std::map<std::string, Twins> values_;
  std::pair<Ints, Ints> image_;                          // its sides, before and after
  std::map<Ints, Ints> grids_;                           // likewise those of each map
  std::map<std::int64_t, std::vector<Stretch>> counts_;  // the cells behind an axis of that length
  std::int64_t most_ = INT64_MAX;                        // that a TopK can still pick
};

}  // namespace

Graph resize_input(Graph graph, const Ints& sides, bool channels_last) {
  const std::string image = main_input(graph).name;
  InputResizer resizer(graph);
  for (Port& input : graph.inputs) {
    const auto blank = [&] {
      Ints sizes;
      for (const Dimension& axis : input.shape.value_or(std::vector<Dimension>{}))
        sizes.push_back(std::max<std::int64_t>(axis.size, 1));
      return at::zeros(sizes, input.type);
    };
    const at::Tensor before = blank();
    if (input.name == image) {
      if (!input.shape || input.shape->size() < 3) return graph;
      const auto height = input.shape->end() - (channels_last ? 3 : 2);
      const Ints old = {height[0].size, height[1].size};
      if (old == sides || std::ranges::min(old) < 1) return graph;
      resizer.set_image(old, sides);
      height[0] = {sides[0]};
      height[1] = {sides[1]};
    }
    resizer.feed(input.name, before, blank());
  }
  try {
    resizer.run();
  } catch (const InputError& error) {
    throw InputError(
        "data.size=[{},{}] does not fit the model, since {}; try a multiple of its largest stride, "
        "or export it again at that size",
        sides[0], sides[1], error.what());
  }
  if (graph.metadata.contains("imgsz"))
    graph.metadata["imgsz"] = fmt::format("[{}, {}]", sides[0], sides[1]);
  prune(graph);
  return graph;
}

}  // namespace bitflock
