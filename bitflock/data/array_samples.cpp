#include "bitflock/data/array_samples.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"

namespace bitflock {

ArraySamples::Input ArraySamples::input_from(const StoredArray& array, const Port& port,
                                             bool batched) {
  const Ints& sizes = array.sizes();
  if (!port.shape)
    return {array, {sizes.begin() + (sizes.empty() ? 0 : 1), sizes.end()}, !sizes.empty()};
  const std::int64_t rank = std::ssize(*port.shape) - (batched ? 1 : 0);
  const std::int64_t extra = std::ssize(sizes) - rank;
  // Stacking batches of one leaves a second axis.
  if (extra == 0 || extra == 1 || (extra == 2 && sizes[1] == 1)) {
    const Ints sample(sizes.end() - rank, sizes.end());
    Ints whole = sample;
    if (batched) whole.insert(whole.begin(), 1);
    if (fits(port, whole, batched ? 1 : 0)) return {array, sample, extra > 0};
  }
  throw InputError("array '{}' is {}, but the model's input '{}' is {}", array.name(), sizes,
                   port.name, port.shape_text());
}

ArraySamples::ArraySamples(const FileList& files, const Graph& model) {
  for (std::size_t file = 0; file < files.size(); ++file) {
    const std::vector<StoredArray> all = StoredArray::all_in(files[file]);
    std::vector<Input>& inputs = files_.emplace_back();
    std::optional<std::int64_t> count;
    for (const StoredArray& array : arrays_for_inputs(all, model)) {
      const Port& port = model.inputs[inputs.size()];
      if (!inputs.emplace_back(input_from(array, port, has_batch_axis(model, port))).has_rows)
        continue;
      if (count && count != array.sizes().front())
        throw InputError("array '{}' has {} samples, but another in its file {}", array.name(),
                         array.sizes().front(), *count);
      count = array.sizes().front();
    }
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + count.value_or(1));
    if (const StoredArray* labels = labels_among(all, model))
      add_labels(*labels, count.value_or(1));
  }
  if (std::ssize(labels_) != size()) labels_.clear();
}

// Anything but a class for each sample, such as a mask, is for another task.
void ArraySamples::add_labels(const StoredArray& array, std::int64_t count) {
  if (array.sizes().size() > 2) return;
  at::Tensor values = array.read().to(at::kDouble);
  if (values.dim() == 2 && values.size(1) > 1) values = values.argmax(1);  // one-hot
  constexpr int kMostClasses = 1000000;
  if (values.numel() != count ||
      !((values >= 0) & (values < kMostClasses) & (values == values.round())).all().item<bool>())
    throw InputError(
        "array '{}' must hold a class number, from 0, for each of its file's {} samples",
        array.name(), count);
  std::ranges::copy(to_ints(values), std::back_inserter(labels_));
}

bool ArraySamples::are_alike() const {
  return std::ranges::all_of(files_, [&](const std::vector<Input>& inputs) {
    return std::ranges::equal(inputs, files_.front(), {}, &Input::sizes, &Input::sizes);
  });
}

Ints ArraySamples::for_each_sample(const Ints& by_file) const {
  Ints values;
  for (std::size_t file = 0; file < ends_.size(); ++file) values.resize(ends_[file], by_file[file]);
  return values;
}

std::vector<at::Tensor> ArraySamples::load(const Ints& samples) const {
  std::vector<at::Tensor> stacked;
  for (std::size_t index = 0; index < files_.front().size(); ++index) {
    std::vector<at::Tensor> rows;
    for (const std::int64_t sample : samples) {
      const auto file = std::ranges::upper_bound(ends_, sample) - ends_.begin();
      const Input& input = files_[file][index];
      if (!rows.empty() && rows.front().sizes() != input.sizes)
        throw InputError("array '{}' has samples of {}, unlike others; leave train.slice at 1",
                         input.array.name(), input.sizes);
      const at::Tensor row = input.has_rows
                                 ? input.array.read_row(sample - (file > 0 ? ends_[file - 1] : 0))
                                 : input.array.read();
      rows.push_back(row.reshape(input.sizes));
    }
    stacked.push_back(at::stack(rows));
  }
  return stacked;
}

}  // namespace bitflock
