// The verb that adds up the slices' results, while later ones are still being computed, and the one
// that updates weights from sums that were left in shares.

#include <deque>

#include "bitflock/fleet/fleet.h"

namespace bitflock {

// This worker's subtrees of each part, as its threads fill them in.
class Fleet::Parcels {
 public:
  Parcels(std::size_t parts, Merge merge, std::int64_t slices) : missing_(parts, slices) {
    for (std::size_t part = 0; part < parts; ++part) trees_.emplace_back(merge);
  }

  [[nodiscard]] std::size_t parts() const { return trees_.size(); }

  void add(std::size_t part, std::int64_t slice, at::Tensor value) {
    TORCH_INTERNAL_ASSERT(value.dim() == 1 && value.is_contiguous());
    trees_.at(part).add({slice, 1}, std::move(value));
    const std::scoped_lock lock(mutex_);
    if (--missing_[part] == 0) changed_.notify_all();
  }

  /// The threads are done, or have failed.
  void close(std::exception_ptr failure) {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    failure_ = std::move(failure);
    changed_.notify_all();
  }

  /// Waits until a part is whole, or throws the threads' failure. The last part waits for their
  /// end.
  TreeSum& await(std::size_t part) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || (missing_[part] == 0 && part + 1 < parts()); });
    if (failure_) std::rethrow_exception(failure_);
    if (missing_[part] != 0) throw std::logic_error("a slice did not give each part of a sum once");
    return trees_[part];
  }

 private:
  std::deque<TreeSum> trees_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::int64_t> missing_;
  bool closed_ = false;
  std::exception_ptr failure_;
};

std::vector<at::Tensor> Fleet::sum_any(const SpreadSlices& batch,
                                       const std::vector<std::int64_t>& rows, Merge merge,
                                       const ComputeParts& compute) {
  const InsideVerb inside(inside_verb_);
  const std::size_t parts = rows.size();
  const Share share = share_of(batch.count);
  const Clock::time_point began = Clock::now();
  Parcels parcels(parts, merge, share.size());
  std::vector<at::Tensor> totals;
  std::exception_ptr failure;
  std::atomic<bool> in_vain = false;
  const auto exchange_all = [&] {
    try {
      while (totals.size() < parts)
        totals.push_back(
            exchange_part(batch, merge, parcels, totals.size(), rows[totals.size()], began));
    } catch (...) {
      failure = std::current_exception();
      in_vain = true;
    }
  };
  std::jthread courier;
  if (parts > 1 && overlaps_) {
    try {
      courier = std::jthread([&] {
        compute_on_this_thread_only();
        exchange_all();
      });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): it all goes at the end
    }
  }
  try {
    threads_->for_each(share.size(), [&](std::int64_t index) {
      const std::int64_t slice = share.begin + index;
      const std::any input = batch.source->take(batch.batch, slice);
      if (in_vain) return;
      compute(input, [&](std::size_t part, at::Tensor value) {
        if (batch.cut_by_fleet && merge == Merge::add && value.is_floating_point())
          throw std::logic_error("a float sum over a sweep would depend on the worker count");
        parcels.add(part, slice, std::move(value));
      });
    });
    parcels.close(nullptr);
  } catch (...) {
    parcels.close(std::current_exception());
  }
  if (courier.joinable()) {
    courier.join();
  } else {
    exchange_all();
  }
  if (failure) std::rethrow_exception(failure);
  return totals;
}

at::Tensor Fleet::exchange_part(const SpreadSlices& batch, Merge merge, Parcels& parcels,
                                std::size_t part, std::int64_t rows, Clock::time_point began) {
  std::vector<at::Tensor> subtrees;
  const std::vector<Header> headers = exchange_headers(Verb::sum, batch, [&](Header& own) {
    TreeSum& tree = parcels.await(part);
    subtrees = transport_->size() == 1 ? std::vector{tree.take_total()} : tree.take_subtrees();
    if (part + 1 == parcels.parts()) own.lap = lap_since(began, batch);
    if (subtrees.empty()) return;
    own.size = subtrees.front().numel();
    own.type = static_cast<std::int64_t>(subtrees.front().scalar_type());
    if (!subtrees.front().is_cpu()) own.type = ~own.type;
  });
  if (transport_->size() == 1) return subtrees.front();

  const Header& model = headers.back();  // the last worker always has a slice
  for (int rank = 0; rank < transport_->size(); ++rank) {
    const bool has_slices = Share::of(batch.count, rank, transport_->size()).size() > 0;
    if (has_slices && (headers[rank].size != model.size || headers[rank].type != model.type))
      throw SharedError(RunError::kStatus,
                        fmt::format("{} has {} values to add in batch {}, but {} has {}",
                                    name_of(rank), headers[rank].size, batch.batch + 1,
                                    name_of(headers.size() - 1), model.size));
  }
  try {
    const at::Device memory = model.type < 0 ? device_ : at::kCPU;
    const auto type = static_cast<at::ScalarType>(std::max(model.type, ~model.type));
    return exchange_subtrees(channel_for(memory), batch.count, merge, std::move(subtrees),
                             model.size, type, rows)
        .to(memory);
  } catch (const std::exception& error) {
    abort(error);
  }
}

void Fleet::update_rows(const std::vector<at::Tensor>& tensors,
                        const std::function<void(std::size_t, Share)>& update) {
  if (tensors.empty()) return;
  meet(Verb::update_rows, {}, [&](Header& /*own*/) {
    if (!update) return;
    const int pieces = threads_->count();
    threads_->for_each(std::ssize(tensors) * pieces, [&](std::int64_t task) {
      const Share own = share_of(tensors[task / pieces].size(0));
      const Share piece = Share::of(own.size(), static_cast<int>(task % pieces), pieces);
      update(task / pieces, {own.begin + piece.begin, own.begin + piece.end});
    });
  });
  try {
    for (const at::Tensor& tensor : tensors) {
      std::vector<std::size_t> sizes(transport_->size());
      for (int rank = 0; rank < transport_->size(); ++rank)
        sizes[rank] = Share::of(tensor.size(0), rank, transport_->size()).size() *
                      (tensor.nbytes() / tensor.size(0));
      transport_->all_gather(static_cast<std::byte*>(tensor.data_ptr()), Parts::adjoining(sizes));
    }
  } catch (const std::exception& error) {
    abort(error);
  }
}

}  // namespace bitflock
