#pragma once

// Slice results are merged along one binary tree over the slice index. Float addition is not
// associative, so only a fixed tree gives the same bits whoever computes which slice.

#include <ATen/core/Tensor.h>

#include <compare>
#include <cstdint>
#include <map>
#include <mutex>

#include "bitflock/fleet/channel.h"

namespace bitflock {

enum class Merge : std::uint8_t { add, min, max };

void merge_into(const at::Tensor& total, const at::Tensor& other, Merge merge);

/// The slices [begin, end).
struct Share {
  std::int64_t begin;
  std::int64_t end;

  /// What worker `rank` of `size` takes of `count` things.
  static Share of(std::int64_t count, int rank, int size) {
    return {count * rank / size, count * (rank + 1) / size};
  }
  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// The node above `length` slices from `begin` on. Its length is a power of two that divides
/// `begin`.
struct Subtree {
  std::int64_t begin;
  std::int64_t length;
  auto operator<=>(const Subtree&) const = default;
};

/// The fewest subtrees that make up a share, in order.
std::vector<Subtree> subtrees_of(Share share);

/// Merges two subtrees as soon as both are there, so it holds few whatever their number.
class TreeSum {
 public:
  explicit TreeSum(Merge merge) : merge_(merge) {}

  /// It may write into `value`, unless that is a single slice's, which autograd may share with
  /// others. Threads may call this at once, in any order.
  void add(Subtree subtree, at::Tensor value);
  /// The subtrees that are still apart, in order.
  std::vector<at::Tensor> take_subtrees();
  /// The root, once all slices are in.
  at::Tensor take_total();

 private:
  Merge merge_;
  std::mutex mutex_;
  std::map<Subtree, at::Tensor> waiting_;
};

/// The root over all `slices`, from the subtrees of this worker's share. Each worker finishes the
/// tree for one part of the elements, and the parts are then gathered. If the elements are so many
/// `rows`, that part is its share of them, and the rest of its result is not gathered and means
/// nothing. The result lies in the channel's memory.
at::Tensor exchange_subtrees(Channel& channel, std::int64_t slices, Merge merge,
                             std::vector<at::Tensor> own, std::int64_t elements,
                             at::ScalarType type, std::int64_t rows = 0);

}  // namespace bitflock
