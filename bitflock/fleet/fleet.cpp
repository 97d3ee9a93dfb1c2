#include "bitflock/fleet/fleet.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "bitflock/base/error.h"
#include "bitflock/fleet/cores.h"

namespace bitflock {
namespace {

// A failure that all workers know of, and are all throwing.
class SharedError : public Error {
 public:
  using Error::Error;
};

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return RunError("out of memory; lower train.slice or --threads");
  } catch (const std::exception& error) {
    return RunError("{}", first_line(error));
  }
}

template <class T>
std::vector<T> all_gather_values(Transport& transport, const T& own) {
  std::vector<T> all(transport.size());
  all[transport.rank()] = own;
  transport.all_gather(reinterpret_cast<std::byte*>(all.data()),
                       Parts::adjoining(std::vector<std::size_t>(all.size(), sizeof(T))));
  return all;
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

Fleet::Fleet(std::unique_ptr<Transport> transport, int threads, at::Device device)
    : transport_(std::move(transport)),
      device_(device),
      lanes_(threads > 0 ? threads : cores_for_worker(transport_->local_size())) {
  for (const int count : all_gather_values(*transport_, lanes_.count())) total_lanes_ += count;
}

Progress& Fleet::voice(Progress& shown) { return transport_->rank() == 0 ? shown : silence_; }

std::string Fleet::describe() const {
  return fmt::format("{}, {} in all", counted(transport_->size(), "worker"),
                     counted(total_lanes_, "thread"));
}

std::int64_t Fleet::idle_lanes(std::int64_t slices) const {
  return std::max<std::int64_t>(0, total_lanes_ - slices);
}

void Fleet::require_workers(int count) const {
  if (count == transport_->size()) return;
  throw InputError("--workers {} does not match the {} that the launcher started; leave it out",
                   count, counted(transport_->size(), "worker"));
}

std::int64_t Fleet::sweep_round() const {
  // Long enough to even out the lanes, short enough for progress and errors to show promptly.
  constexpr std::int64_t kSlicesPerLane = 8;
  return kSlicesPerLane * total_lanes_;
}

Share Fleet::share_of(std::int64_t slices) const {
  return Share::of(slices, transport_->rank(), transport_->size());
}

std::string Fleet::worker_name() const {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("worker {} on {}", transport_->rank(), host.data());
}

std::unique_ptr<Prefetcher> Fleet::prefetch(
    std::int64_t batches, const std::function<std::int64_t(std::int64_t)>& slices_in,
    Prefetcher::Load load) {
  return std::make_unique<Prefetcher>(
      batches, [this, slices_in](std::int64_t batch) { return share_of(slices_in(batch)); },
      std::move(load), lanes_.count());
}

std::vector<std::string> Fleet::share_payloads(const std::vector<Header>& headers,
                                               const std::string& own) {
  std::vector<std::size_t> sizes;
  for (const Header& header : headers) sizes.push_back(header.size);
  const Parts parts = Parts::adjoining(sizes);
  std::vector<std::string> payloads(headers.size());
  if (parts.total() == 0) return payloads;
  try {
    std::string all(parts.total(), '\0');
    own.copy(&all[parts.offsets[transport_->rank()]], own.size());
    transport_->all_gather(reinterpret_cast<std::byte*>(all.data()), parts);
    for (std::size_t rank = 0; rank < headers.size(); ++rank)
      payloads[rank] = all.substr(parts.offsets[rank], sizes[rank]);
  } catch (const std::exception&) {
    transport_->abort(fmt::format("{} ({})", current_error().what(), worker_name()));
  }
  return payloads;
}

// Every verb starts with the same exchange, so a worker that failed anywhere meets the others in
// whichever verb they have reached.
std::vector<Fleet::Header> Fleet::meet(Verb verb, std::int64_t slices,
                                       const std::function<void(Header&)>& own_work) {
  if (inside_verb_.exchange(true))
    throw std::logic_error("a verb of the fleet was called inside another");
  Header own{static_cast<std::int64_t>(verb), slices};
  std::string message;
  try {
    own_work(own);
  } catch (const std::exception&) {
    const Error error = current_error();
    own.status = error.exit_status();
    message = error.what();
  }
  inside_verb_ = false;
  if (own.status != 0) {
    message += fmt::format("\n({})", worker_name());
    own.size = std::ssize(message);
  }
  std::vector<Header> headers = all_gather_values(*transport_, own);

  const auto has_failed = [](const Header& header) { return header.status != 0; };
  const auto failed = std::ranges::find_if(headers, has_failed);
  if (failed != headers.end()) {
    for (Header& header : headers) header.size = has_failed(header) ? header.size : 0;
    std::string first = share_payloads(headers, message)[failed - headers.begin()];
    // The worker's name is noise where all fail alike, or where one worker acts for all.
    const std::size_t name = first.rfind('\n');
    const bool for_all = failed->verb == static_cast<std::int64_t>(Verb::once) ||
                         std::ranges::all_of(headers, has_failed);
    if (for_all) {
      first.erase(name);
    } else {
      first[name] = ' ';
    }
    throw SharedError(static_cast<int>(failed->status), first);
  }
  for (std::size_t rank = 1; rank < headers.size(); ++rank) {
    if (headers[rank].verb != headers[0].verb || headers[rank].slices != headers[0].slices) {
      throw SharedError(RunError::kStatus,
                        fmt::format("worker {} is out of step with worker 0; start all workers "
                                    "with the same program and arguments",
                                    rank));
    }
  }
  return headers;
}

int Fleet::run(const std::function<void()>& program,
               const std::function<void(const std::string&)>& report) {
  try {
    std::exception_ptr failure;
    try {
      program();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    meet(Verb::finish, 0, [&](Header&) {
      if (failure) std::rethrow_exception(failure);
    });
    return 0;
  } catch (const SharedError& error) {
    if (transport_->rank() == 0) report(error.what());
    return error.exit_status();
  }
}

at::Tensor Fleet::sum_any(const SpreadSlices& batch, Merge merge,
                          const std::function<at::Tensor(const std::any&)>& compute) {
  TreeSum tree(merge);
  std::vector<at::Tensor> subtrees;
  const std::vector<Header> headers = meet(Verb::sum, batch.count, [&](Header& own) {
    const Share share = share_of(batch.count);
    lanes_.for_each(share.size(), [&](std::int64_t index) {
      const std::int64_t slice = share.begin + index;
      at::Tensor result = compute(batch.source->take(batch.batch, slice));
      TORCH_INTERNAL_ASSERT(result.dim() == 1 && result.is_contiguous());
      if (batch.cut_by_fleet && merge == Merge::add && result.is_floating_point()) {
        throw std::logic_error("a float sum over a sweep would depend on the worker count");
      }
      tree.add({slice, 1}, std::move(result));
    });
    subtrees = transport_->size() == 1 ? std::vector{tree.take_total()} : tree.take_subtrees();
    if (subtrees.empty()) return;
    own.size = subtrees.front().numel();
    own.type = static_cast<std::int64_t>(subtrees.front().scalar_type());
  });
  if (transport_->size() == 1) return subtrees.front();

  const Header& model = headers.back();  // the last worker always has a slice
  for (int rank = 0; rank < transport_->size(); ++rank) {
    const bool has_slices = Share::of(batch.count, rank, transport_->size()).size() > 0;
    if (has_slices && (headers[rank].size != model.size || headers[rank].type != model.type)) {
      throw SharedError(RunError::kStatus,
                        fmt::format("worker {} has a result of another size than worker {}", rank,
                                    headers.size() - 1));
    }
  }
  try {
    return exchange_subtrees(
        *transport_, batch.count, merge, std::move(subtrees), model.size,
        at::TensorOptions(static_cast<at::ScalarType>(model.type)).device(device_));
  } catch (const std::exception&) {
    transport_->abort(fmt::format("{} ({})", current_error().what(), worker_name()));
  }
  return {};
}

std::vector<std::string> Fleet::gather_any(
    const SpreadSlices& batch, const std::function<std::string(const std::any&)>& compute) {
  std::string own;  // each result behind its length
  const std::vector<Header> headers = meet(Verb::gather, batch.count, [&](Header& header) {
    const Share share = share_of(batch.count);
    std::vector<std::string> results(share.size());
    lanes_.for_each(share.size(), [&](std::int64_t index) {
      results[index] = compute(batch.source->take(batch.batch, share.begin + index));
    });
    for (const std::string& result : results) {
      const std::size_t length = result.size();
      own.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(result);
    }
    header.size = std::ssize(own);
  });
  std::vector<std::string> results;
  for (const std::string& payload : share_payloads(headers, own)) {
    for (std::size_t at = 0, length = 0; at < payload.size(); at += sizeof(length) + length) {
      std::memcpy(&length, &payload[at], sizeof(length));
      results.push_back(payload.substr(at + sizeof(length), length));
    }
  }
  return results;
}

std::string Fleet::once_any(const std::function<std::string()>& work) {
  std::string result;
  const std::vector<Header> headers = meet(Verb::once, 0, [&](Header& header) {
    if (transport_->rank() == 0) result = work();
    header.size = std::ssize(result);
  });
  return transport_->size() == 1 ? result : share_payloads(headers, result).front();
}

}  // namespace bitflock
