// Add and Mul: of residuals, and of a map and a value for each channel, as in squeeze-and-excite.

#include <ATen/ops/empty.h>

#include "bitflock/exec/fused/ended_step.h"
#include "bitflock/exec/integer/gpu_steps.h"

namespace bitflock {
namespace {

// The second operand: as large as the first, or one row for each of its samples or for all.
class Operand {
 public:
  static std::optional<Operand> beside(const Layout& layout, const Value& value) {
    const at::IntArrayRef sizes = value.data().sizes();
    if (sizes == layout.sizes()) return Operand(layout, HeldRows(layout, value), sizes, 0);
    if (sizes.size() > layout.sizes().size() || layout.inner_axis() == 0) return std::nullopt;
    Ints own(layout.sizes().size() - sizes.size(), 1);
    own.insert(own.end(), sizes.begin(), sizes.end());
    Ints row(own.size(), 1);
    row[0] = own[0] == 1 ? 1 : layout.sizes()[0];
    row[layout.inner_axis()] = layout.channels();
    if (own != row) return std::nullopt;
    Value shaped = value;
    shaped.values = value.data().detach().reshape(row);
    return Operand(layout, HeldRows(Layout(row, layout.inner_axis()), shaped), sizes, row[0]);
  }

  [[nodiscard]] bool is_whole() const { return groups_ == 0; }

  // Calls body(first row, rows, the operand's values for them). For an operand of single rows, the
  // result is what the body has added to `sums` in the rows of each.
  template <class Body>
  at::Tensor sweep(Body body, Block* sums = nullptr) const {
    Block block(layout_);
    const std::int64_t groups = std::max<std::int64_t>(groups_, 1);
    const std::int64_t rows = layout_.rows() / groups;
    const at::Tensor totals = sums != nullptr ? at::empty(sizes_, at::kFloat) : at::Tensor();
    for (std::int64_t group = 0; group < groups; ++group) {
      if (!is_whole()) block.repeat(rows_, group);
      layout_.for_blocks(group * rows, rows, [&](std::int64_t first, std::int64_t count) {
        body(first, count, is_whole() ? block.read(rows_, first, count).data() : block.data());
      });
      if (sums != nullptr) sums->take_sums(&elements<float>(totals)[group * layout_.channels()]);
    }
    return totals;
  }

 private:
  Operand(Layout layout, HeldRows rows, at::IntArrayRef sizes, std::int64_t groups)
      : layout_(std::move(layout)), rows_(std::move(rows)), sizes_(sizes.vec()), groups_(groups) {}

  Layout layout_;
  HeldRows rows_;
  Ints sizes_;
  std::int64_t groups_;
};

Tensors product_gradients(const Layout& layout, const HeldRows& map, const Operand& other,
                          const at::Tensor& gradient, bool of_other) {
  Tensors results = {layout.empty(gradient.scalar_type()), {}};
  const bool is_whole = of_other && other.is_whole();
  if (is_whole) results[1] = layout.empty(gradient.scalar_type());
  const HeldRows incoming(layout, gradient);
  const HeldRows for_map(layout, results[0]);
  const HeldRows for_other(layout, results[is_whole ? 1 : 0]);
  Block block(layout);
  Block factors(layout);
  Block sums(layout);
  const auto pass = [&](std::int64_t first, std::int64_t count, const float* others) {
    const std::span<float> own = block.read(incoming, first, count);
    if (of_other) factors.read(map, first, count);
    if (is_whole) {
      kernels::multiply_by(factors.rows(count), own.data());
      kernels::write_rows(factors.rows(count), for_other, first);
    } else if (of_other) {
      kernels::add_products(sums.rows(count), factors.data(), own.data());
    }
    kernels::multiply_by(own, others);
    kernels::write_rows(own, for_map, first);
  };
  const at::Tensor totals = other.sweep(pass, of_other && !is_whole ? &sums : nullptr);
  if (totals.defined()) results[1] = totals;
  return results;
}

// With ONNX Runtime's order of operations.
Value add_codes(const Value& left, const Value& right, const Ending& ending,
                const at::Tensor& scale) {
  const Layout layout = Layout::of(left.codes);
  const Finisher finisher(ending, scale, layout, {left.tensor, right.tensor});
  const kernels::CodeRange range = finisher.range();
  const kernels::AddFactors factors = kernels::add_factors(
      left.scale / finisher.scale(), static_cast<float>(left.zero_point),
      right.scale / finisher.scale(), static_cast<float>(right.zero_point), range.offset);
  const Tensors codes = {layout.dense(left.codes), layout.dense(right.codes)};
  kernels::add_codes(elements<std::uint8_t>(codes[0]), elements<std::uint8_t>(codes[1]), factors,
                     kernels::add_range(range), finisher.output());
  return finisher.finish(
      [](const Passed& passed, Wanted) { return Tensors{passed.gradient, passed.gradient}; });
}

std::optional<Value> combine(const Node& node, Inputs inputs, const Ending& ending,
                             const at::Tensor& scale) {
  if (!std::ranges::all_of(inputs, has_rows)) return std::nullopt;
  const bool adds = node.op == "Add";
  const bool swaps = inputs[1].tensor.numel() > inputs[0].tensor.numel();
  const Value& map = inputs[swaps ? 1 : 0];
  const Value& second = inputs[swaps ? 0 : 1];
  if (adds && map.codes.defined() && second.codes.defined() && ending.encoding &&
      !ending.activates() && map.codes.sizes() == second.codes.sizes())
    return add_codes(map, second, ending, scale);
  const Layout layout = Layout::of(map.data());
  const std::optional<Operand> other = Operand::beside(layout, second);
  if (!other) return std::nullopt;

  const bool widens = other->is_whole() && real_type_of(second) == at::kFloat;
  Finisher finisher(ending, scale, layout, {map.tensor, second.tensor},
                    widens ? at::kFloat : real_type_of(map));
  const HeldRows rows(layout, map);
  Block block(layout);
  other->sweep([&](std::int64_t first, std::int64_t count, const float* others) {
    const std::span<float> values = block.read(rows, first, count);
    (adds ? kernels::add_to : kernels::multiply_by)(values, others);
    finisher.take(first, values);
  });
  if (!adds) {
    return finisher.finish([layout, rows, own = *other](const Passed& passed, Wanted wanted) {
      return product_gradients(layout, rows, own, passed.gradient, wanted[1]);
    });
  }
  return finisher.finish(
      [sizes = second.tensor.sizes().vec()](const Passed& passed, Wanted wanted) {
        const at::Tensor& own = passed.gradient;
        return Tensors{
            own, !wanted[1] || own.sizes() == sizes ? own : own.to(at::kFloat).sum_to_size(sizes)};
      });
}

std::unique_ptr<const Step> add_on_gpu(const Node& node, Matcher& matcher) {
  if (node.op != "Add" || codes_in(node, 0, matcher) == nullptr ||
      codes_in(node, 1, matcher) == nullptr || !is_encoded(node.outputs[0], matcher))
    return nullptr;
  Node fused = as_integer(node);
  const Encoding encoding = Ending::absorb(fused, matcher).encoding.value_or(Encoding{});
  return simple_step(fused, [encoding](const Node&, Inputs inputs) {
    return inputs[0].codes.sizes() == inputs[1].codes.sizes()
               ? gpu::add(inputs[0], inputs[1], inputs[2].tensor, encoding)
               : gpu::quantize(inputs[0].real() + inputs[1].real(), inputs[2].tensor, encoding);
  });
}

}  // namespace

std::unique_ptr<const Step> fuse_binary(const Node& node, Matcher& matcher) {
  if (node.inputs.size() != 2) return nullptr;
  return matcher.runtime.device.is_cpu() ? ended_step(node, matcher, combine)
                                         : add_on_gpu(node, matcher);
}

}  // namespace bitflock
