#include "bitflock/fleet/tree_sum.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <functional>

namespace bitflock {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

at::Tensor merged(const at::Tensor& left, const at::Tensor& right, Merge merge) {
  if (merge == Merge::add) return left.add(right);
  return merge == Merge::min ? left.clamp_max(right) : left.clamp_min(right);
}

// Whole rows; or else of one size, as NCCL gathers them, of which the last may end early or be
// empty.
Share part_of_elements(std::int64_t elements, std::int64_t rows, int size, int rank) {
  if (rows > 0) {
    const Share share = Share::of(rows, rank, size);
    return {share.begin * (elements / rows), share.end * (elements / rows)};
  }
  const std::int64_t shard = (elements + size - 1) / size;
  return {std::min(rank * shard, elements), std::min((rank + 1) * shard, elements)};
}

at::Tensor room_for_total(const at::Tensor& spare, std::int64_t count, bool stays_partial,
                          at::TensorOptions options) {
  if (spare.defined() && spare.numel() == count) return spare;
  return stays_partial ? at::zeros({count}, options) : at::empty({count}, options);
}

}  // namespace

void merge_into(const at::Tensor& total, const at::Tensor& other, Merge merge) {
  if (merge == Merge::add) total.add_(other);
  if (merge == Merge::min) total.clamp_max_(other);
  if (merge == Merge::max) total.clamp_min_(other);
}

std::vector<Subtree> subtrees_of(Share share) {
  std::vector<Subtree> subtrees;
  for (std::int64_t begin = share.begin; begin < share.end;) {
    std::int64_t length = 1;
    while (begin % (2 * length) == 0 && begin + 2 * length <= share.end) length *= 2;
    subtrees.push_back({begin, length});
    begin += length;
  }
  return subtrees;
}

void TreeSum::add(Subtree subtree, at::Tensor value) {
  while (true) {
    std::unique_lock lock(mutex_);
    const bool is_left = subtree.begin % (2 * subtree.length) == 0;
    const std::int64_t sibling_begin = subtree.begin + (is_left ? subtree.length : -subtree.length);
    auto sibling = waiting_.extract({sibling_begin, subtree.length});
    if (sibling.empty()) {
      waiting_.emplace(subtree, std::move(value));
      return;
    }
    lock.unlock();
    if (!is_left) std::swap(value, sibling.mapped());
    if (subtree.length == 1) {
      value = merged(value, sibling.mapped(), merge_);
    } else {
      merge_into(value, sibling.mapped(), merge_);
    }
    subtree = {std::min(subtree.begin, sibling_begin), 2 * subtree.length};
  }
}

std::vector<at::Tensor> TreeSum::take_subtrees() {
  std::vector<at::Tensor> values;
  for (auto& [subtree, value] : waiting_) values.push_back(std::move(value));
  waiting_.clear();
  return values;
}

at::Tensor TreeSum::take_total() {
  // What is left are ever smaller subtrees, each the right child of a node that lacks slices.
  std::vector<at::Tensor> values = take_subtrees();
  for (; values.size() > 1; values.pop_back())
    merge_into(values[values.size() - 2], values.back(), merge_);
  return values.at(0);
}

at::Tensor exchange_subtrees(Channel& channel, std::int64_t slices, Merge merge,
                             std::vector<at::Tensor> own, std::int64_t elements,
                             at::ScalarType type, std::int64_t rows) {
  const int size = channel.size();
  const auto options = at::TensorOptions(type).device(channel.memory());
  const std::size_t element_size = c10::elementSize(type);
  const std::int64_t shard = (elements + size - 1) / size;
  const auto shard_of = std::bind_front(part_of_elements, elements, rows, size);
  std::vector<std::vector<Subtree>> subtrees;
  std::vector<std::size_t> shard_bytes;
  std::size_t rounds = 0;
  for (int rank = 0; rank < size; ++rank) {
    subtrees.push_back(subtrees_of(Share::of(slices, rank, size)));
    shard_bytes.push_back(shard_of(rank).size() * element_size);
    rounds = std::max(rounds, subtrees.back().size());
  }

  const Parts nothing = Parts::adjoining(std::vector<std::size_t>(size, 0));
  Parts others = Parts::adjoining(shard_bytes);
  others.sizes[channel.rank()] = 0;
  const Share mine = shard_of(channel.rank());

  // Where it can, the sum stays in a subtree that this worker has made, and is not copied.
  at::Tensor spare;
  TreeSum tree(merge);
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<std::size_t> incoming;
    for (const auto& held : subtrees)
      incoming.push_back(round < held.size() ? mine.size() * element_size : 0);
    incoming[channel.rank()] = 0;
    const Parts parts = Parts::adjoining(incoming);
    const at::Tensor received =
        at::empty({static_cast<std::int64_t>(parts.total() / element_size)}, options);
    const bool sending = round < own.size();
    const at::Tensor sent =
        sending ? std::exchange(own[round], at::Tensor()).to(options) : at::empty({1}, options);
    if (sending && subtrees[channel.rank()][round].length > 1) spare = sent;
    channel.all_to_all(bytes_of(sent), sending ? others : nothing, bytes_of(received), parts);
    for (int rank = 0; rank < size; ++rank) {
      if (round >= subtrees[rank].size()) continue;
      const auto first = static_cast<std::int64_t>(parts.offsets[rank] / element_size);
      tree.add(subtrees[rank][round], rank == channel.rank()
                                          ? sent.narrow(0, mine.begin, mine.size())
                                          : received.narrow(0, first, mine.size()));
    }
  }
  at::Tensor total = room_for_total(spare, rows > 0 ? elements : shard * size, rows > 0, options);
  total.narrow(0, mine.begin, mine.size()).copy_(tree.take_total());
  if (rows > 0) return total;
  channel.all_gather(bytes_of(total), Parts::adjoining(std::vector(size, shard * element_size)));
  return total.narrow(0, 0, elements);
}

}  // namespace bitflock
