#include "bitflock/targets/litert/network.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include "bitflock/graph/builder.h"

namespace bitflock::litert {
namespace {

std::int64_t highest_code(at::ScalarType type) { return type == at::kShort ? INT16_MAX : INT8_MAX; }

// The stored order in which a tensor has these sizes without moving an element; empty if none.
// Both shapes fall into runs of axes with equal products. Each old run must lie together.
Ints order_of_view(const Ints& old_sizes, const Ints& old_order, const Ints& sizes) {
  std::map<std::int64_t, Ints> runs;  // the new axes, by the first old one
  std::map<std::int64_t, std::int64_t> followed;
  Ints order;
  Ints* run = &order;
  std::int64_t axis = 0;
  std::int64_t previous = 0;
  std::int64_t covered = 1;
  std::int64_t taken = 1;
  const auto take_axes = [&] {
    for (; axis < std::ssize(sizes) && taken * sizes[axis] <= covered; ++axis) {
      taken *= sizes[axis];
      run->push_back(axis);
    }
  };
  take_axes();
  for (std::int64_t old = 0; old < std::ssize(old_sizes); ++old) {
    if (old_sizes[old] == 1) continue;
    if (taken == covered) {
      run = &runs[old];
    } else {
      followed[old] = previous;
    }
    covered *= old_sizes[previous = old];
    take_axes();
  }
  previous = -1;
  for (const std::int64_t old : old_order) {
    if (old_sizes[old] == 1) continue;
    if (followed.contains(old) && followed[old] != previous) return {};
    order.insert(order.end(), runs[old].begin(), runs[old].end());
    previous = old;
  }
  return order;
}

}  // namespace

Bounds Coding::reach() const {
  if (!is_codes()) return {};
  return {static_cast<float>(-highest_code(type) - 1 - zero_point) * scale,
          static_cast<float>(highest_code(type) - zero_point) * scale};
}

Coding Coding::widened(at::ScalarType wider) const {
  constexpr float kFinerSteps = 128;  // 255 of the old ones then fit on either side of zero
  if (wider == type || !is_codes()) return *this;
  return wider == at::kShort ? Coding{wider, scale / kFinerSteps} : Coding{};
}

Coding coding_for(const at::Tensor& values, const Coding& like) {
  constexpr float kFinest = 0x1p-40F;
  if (!like.is_codes()) return like;
  const float low = std::min(values.min().item<float>(), 0.0F);
  const float high = std::max(values.max().item<float>(), 0.0F);
  if (like.type == at::kShort)
    return {like.type, std::max(std::max(-low, high) / INT16_MAX, kFinest)};
  if (high == low) return like;
  const float scale = std::max((high - low) / UINT8_MAX, kFinest);
  return {like.type, scale, INT8_MIN + std::llround(-low / scale)};
}

std::int64_t Placed::place_of(std::int64_t axis) const {
  return std::ranges::find(order, at::maybe_wrap_dim(axis, std::ssize(order))) - order.begin();
}

Ints stored(const Ints& values, const Ints& order) {
  Ints own;
  for (const std::int64_t axis : order) own.push_back(values.at(axis));
  return own;
}

Coding Network::coding(Id id) const {
  const Tensor& own = subgraph.tensors[id];
  return {own.type, own.scales.empty() ? 0 : own.scales[0], own.zero_point};
}

Ints Network::sizes(const Placed& value) const {
  Ints own(value.order.size());
  for (std::size_t i = 0; i < own.size(); ++i) own[value.order[i]] = shape(value.id)[i];
  return own;
}

const Operation* Network::producer(Id id) const {
  return producers_.contains(id) ? &subgraph.operations[producers_.at(id)] : nullptr;
}

Id Network::tensor(const Ints& shape, const Coding& coding) {
  const auto id = static_cast<Id>(subgraph.tensors.size());
  subgraph.tensors.push_back({fmt::format("{};{}", stem, id), shape, coding.type,
                              std::vector(coding.is_codes() ? 1 : 0, coding.scale),
                              coding.zero_point});
  return id;
}

Id Network::constant(const at::Tensor& values, const Coding& coding) {
  const Id id = tensor(values.sizes().vec(), coding);
  const std::int64_t highest = highest_code(coding.type);
  const at::Tensor own =
      coding.is_codes()
          ? ((values / coding.scale).round() + coding.zero_point).clamp(-highest - 1, highest)
          : values;
  subgraph.tensors[id].name = std::to_string(id);
  subgraph.tensors[id].data = own.to(coding.type);
  return id;
}

Id Network::numbers(const Ints& values) { return constant(int_tensor(values), {at::kInt}); }

Id Network::add(Builtin builtin, Ids inputs, const Ints& shape, const Coding& coding,
                Options options) {
  const Id id = tensor(shape, coding);
  producers_[id] = subgraph.operations.size();
  subgraph.operations.push_back({builtin, std::move(inputs), {id}, std::move(options)});
  return id;
}

Placed Network::map(Builtin builtin, const Placed& value, const Coding& coding, Options options) {
  return {add(builtin, {value.id}, shape(value.id), coding, std::move(options)), value.order};
}

Placed Network::combine(Builtin builtin, const Placed& value, double number, const Coding& coding) {
  const at::Tensor operand = at::full({1}, number, at::kDouble);
  const bool selects = builtin == kMaximum || builtin == kMinimum;
  const Id other = constant(operand, selects ? coding : coding_for(operand, coding));
  return {add(builtin, {value.id, other}, shape(value.id), coding,
              builtin == kAdd ? Options{kNoActivation, Flag{0}} : Options{}),
          value.order};
}

Id Network::viewed(Id id, const Ints& shape) {
  if (const Operation* source = producer(id); source != nullptr && source->builtin == kReshape)
    id = source->inputs[0];
  return shape == this->shape(id) ? id : add(kReshape, {id, numbers(shape)}, shape, coding(id));
}

Placed Network::in_order(const Placed& value, const Ints& order) {
  const Ints wanted = stored(sizes(value), order);
  Ints permutation;
  Ints moved;
  for (std::size_t i = 0; i < order.size(); ++i) {
    permutation.push_back(value.place_of(order[i]));
    if (wanted[i] != 1) moved.push_back(permutation.back());
  }
  const std::pair key(value.id, permutation);
  if (!permuted_.contains(key)) {
    permuted_[key] =
        std::ranges::is_sorted(moved)
            ? viewed(value.id, wanted)
            : add(kTranspose, {value.id, numbers(permutation)}, wanted, coding(value.id));
  }
  return {permuted_.at(key), order};
}

Placed Network::with_last(const Placed& value, std::int64_t axis) {
  Ints order = value.order;
  const auto place = order.begin() + value.place_of(axis);
  std::rotate(place, place + 1, order.end());
  return in_order(value, order);
}

Placed Network::reshaped(const Placed& value, const Ints& sizes) {
  if (sizes == this->sizes(value)) return value;
  const Ints order = order_of_view(this->sizes(value), value.order, sizes);
  if (!order.empty()) return {viewed(value.id, stored(sizes, order)), order};
  return {viewed(in_order(value, counting(value.order.size())).id, sizes), counting(sizes.size())};
}

Placed Network::transposed(Placed value, const Ints& permutation) {
  for (std::int64_t& axis : value.order)
    axis = std::ranges::find(permutation, axis) - permutation.begin();
  return value;
}

Placed Network::as(const Placed& value, const Coding& coding) {
  const Coding own = this->coding(value.id);
  if (own == coding) return value;
  const std::pair key(value.id, coding);
  if (!converted_.contains(key)) {
    const bool is_cast = !own.is_codes() && !coding.is_codes();
    const Builtin conversion = coding.is_codes() ? kQuantize : kDequantize;
    converted_[key] = map(is_cast ? kCast : conversion, value, coding).id;
  }
  return {converted_.at(key), value.order};
}

Placed Network::clamped(Placed value, Bounds bounds) {
  const Coding own = coding(value.id);
  if (bounds.floor > own.reach().floor + own.scale / 2)
    value =
        bounds.floor == 0 ? map(kRelu, value, own) : combine(kMaximum, value, bounds.floor, own);
  if (bounds.ceiling < own.reach().ceiling - own.scale / 2)
    value = combine(kMinimum, value, bounds.ceiling, own);
  return value;
}

Placed Network::padded(const Placed& value, const Ints& before, const Ints& after, float fill) {
  Ints pads;
  Ints larger = shape(value.id);
  for (std::size_t i = 0; const std::int64_t axis : value.order) {
    pads.insert(pads.end(), {before[axis], after[axis]});
    larger[i++] += before[axis] + after[axis];
  }
  if (larger == shape(value.id)) return value;
  const Coding own = coding(value.id);
  Ids inputs = {value.id, constant(int_tensor(pads).view({-1, 2}), {at::kInt})};
  if (fill != 0) inputs.push_back(constant(at::full({1}, fill), own));
  return {add(fill != 0 ? kPadWith : kPad, inputs, larger, own), value.order};
}

Placed Network::sliced(const Placed& value, const Ints& starts, const Ints& sizes,
                       const Ints& steps) {
  const bool is_dense = steps == Ints(steps.size(), 1);
  if (is_dense && sizes == this->sizes(value)) return value;
  const auto listed = [&](const Ints& values) { return numbers(stored(values, value.order)); };
  const Ints smaller = stored(sizes, value.order);
  if (is_dense) {
    return {add(kSlice, {value.id, listed(starts), listed(sizes)}, smaller, coding(value.id)),
            value.order};
  }
  Ints ends = starts;
  for (std::size_t axis = 0; axis < ends.size(); ++axis) {
    ends[axis] += (sizes[axis] - 1) * steps[axis] + (steps[axis] > 0 ? 1 : -1);
    if (ends[axis] < 0) ends[axis] -= this->sizes(value)[axis];  // it counts from the end
  }
  return {add(kStridedSlice, {value.id, listed(starts), listed(ends), listed(steps)}, smaller,
              coding(value.id)),
          value.order};
}

}  // namespace bitflock::litert
