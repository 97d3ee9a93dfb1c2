#include "bitflock/fleet/fleet.h"

#include "bitflock/device/gpu.h"
#include "bitflock/fleet/judge.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/majority.h"
#include "bitflock/fleet/signals.h"

namespace bitflock {
namespace {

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

int workers_on_this_host(const Transport& transport) {
  return static_cast<int>(
      std::ranges::count(transport.hosts(), transport.hosts()[transport.rank()]));
}

}  // namespace

Fleet::Fleet(std::unique_ptr<Transport> transport, int threads)
    : transport_(std::move(transport)),
      thread_count_(threads > 0 ? threads : cores_for_worker(workers_on_this_host(*transport_))),
      threads_(std::make_unique<ThreadPool>(thread_count_)),
      overlaps_(gains_from_overlap()) {
  for (const int count : all_gather_values(*transport_, thread_count_)) total_threads_ += count;
  computing_threads_ = total_threads_;
  for (int rank = 0; rank < transport_->size(); ++rank) time_uses_.push_back({name_of(rank)});
}

Progress& Fleet::voice(Progress& shown) {
  if (transport_->rank() == 0) voice_ = &shown;
  return *voice_;
}

std::string Fleet::describe() const {
  return fmt::format(
      "{}, {} in all, on {}", counted(transport_->size(), "worker"),
      counted(total_threads_, "thread"),
      gpus_ == 0 ? "the CPU"
                 : fmt::format("{} ({})", counted(gpus_, "GPU"), this_gpu()->traits().kind));
}

std::int64_t Fleet::idle_threads(std::int64_t slices) const {
  return std::max<std::int64_t>(0, computing_threads_ - slices);
}

void Fleet::require_workers(int count) const {
  if (count == transport_->size()) return;
  throw InputError("--workers {} does not match the {} that the launcher started; leave it out",
                   count, counted(transport_->size(), "worker"));
}

// Within one host an exchange is all copying, and two threads on one core keep each other waiting.
bool Fleet::gains_from_overlap() const {
  const int here = workers_on_this_host(*transport_);
  return transport_->size() > 1 &&
         (here < transport_->size() || thread_count_ < cores_for_worker(here));
}

std::int64_t Fleet::sweep_round() const {
  // Long enough to even out the threads, short enough for progress and errors to show promptly.
  constexpr std::int64_t kSlicesPerThread = 8;
  return kSlicesPerThread * computing_threads_;
}

Share Fleet::share_of(std::int64_t slices) const {
  return Share::of(slices, transport_->rank(), transport_->size());
}

std::string Fleet::name_of(std::size_t worker) const {
  return worker_name(static_cast<int>(worker), transport_->hosts()[worker]);
}

void Fleet::abort(const std::exception& error) {
  transport_->abort(fmt::format("{} ({})", as_error(error).what(), name_of(transport_->rank())));
  std::terminate();  // the compiler cannot know that no override returns
}

std::unique_ptr<Prefetcher> Fleet::prefetch(
    Share batches, const std::function<std::int64_t(std::int64_t)>& slices_in,
    Prefetcher::Load load) {
  return std::make_unique<Prefetcher>(
      batches, [this, slices_in](std::int64_t batch) { return share_of(slices_in(batch)); },
      std::move(load), thread_count_);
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
  } catch (const std::exception& error) {
    abort(error);
  }
  return payloads;
}

Fleet::InsideVerb::InsideVerb(std::atomic<bool>& flag) : flag_(flag) {
  if (flag.exchange(true)) throw std::logic_error("a verb of the fleet was called inside another");
}

Pace::Lap Fleet::lap_since(Clock::time_point began, const SpreadSlices& batch) const {
  const std::int64_t slices = share_of(batch.count).size();
  if (slices == 0) return {};
  return {(slices + threads_->count() - 1) / threads_->count(),
          std::chrono::duration<double>(Clock::now() - began).count()};
}

std::vector<Fleet::Header> Fleet::meet(Verb verb, const SpreadSlices& batch,
                                       const std::function<void(Header&)>& own_work) {
  const InsideVerb inside(inside_verb_);
  const Clock::time_point began = Clock::now();
  return exchange_headers(verb, batch, [&](Header& own) {
    own_work(own);
    own.lap = lap_since(began, batch);
  });
}

// Every verb starts with the same exchange, so a worker that failed anywhere meets the others in
// whichever verb they have reached.
std::vector<Fleet::Header> Fleet::exchange_headers(Verb verb, const SpreadSlices& batch,
                                                   const std::function<void(Header&)>& own_work) {
  Header own{{static_cast<std::int64_t>(verb), batch.batch, batch.count}};
  std::string message;
  try {
    own_work(own);
  } catch (const std::exception& cause) {
    const Error error = as_error(cause);
    own.status = error.exit_status();
    message = error.what();
    own.size = std::ssize(message);
  }
  own.signal = noted_stop_signal();
  own.clock = std::chrono::duration<double>(Clock::now() - started_).count();
  std::vector<Header> headers = all_gather_values(*transport_, own);
  throw_first_failure(headers, message);
  require_one_step(headers);
  take_note_of(headers);
  return headers;
}

void Fleet::throw_first_failure(std::vector<Header> headers, const std::string& own_message) {
  const auto has_failed = [](const Header& header) { return header.status != 0; };
  const auto failed = std::ranges::find_if(headers, has_failed);
  if (failed == headers.end()) return;
  for (Header& header : headers) header.size = has_failed(header) ? header.size : 0;
  const std::size_t worker = failed - headers.begin();
  const std::string message = share_payloads(headers, own_message)[worker];
  // The worker's name is noise where all fail alike, or where one worker acts for all.
  const bool for_all = failed->step.verb == static_cast<std::int64_t>(Verb::once) ||
                       std::ranges::all_of(headers, has_failed);
  throw SharedError(static_cast<int>(failed->status),
                    for_all ? message : fmt::format("{} ({})", message, name_of(worker)));
}

std::string Fleet::Step::text() const {
  constexpr std::array kVerbs = {"sum", "gather", "once", "ask_each", "the end", "update_rows"};
  const std::string name = verb < std::ssize(kVerbs) ? kVerbs.at(verb) : "an unknown verb";
  return slices == 0
             ? name
             : fmt::format("{} of batch {} with {}", name, batch + 1, counted(slices, "slice"));
}

void Fleet::require_one_step(const std::vector<Header>& headers) const {
  const auto split = odd_one_out(headers, &Header::step);
  if (!split) return;
  throw SharedError(RunError::kStatus,
                    fmt::format("{} is out of step: it has reached {}, but {} {}",
                                name_of(split->odd), headers[split->odd].step.text(),
                                name_of(split->usual), headers[split->usual].step.text()));
}

void Fleet::take_note_of(const std::vector<Header>& headers) {
  seconds_ = headers.front().clock;
  std::vector<Pace::Lap> laps;
  for (const Header& header : headers) {
    if (stop_signal_ == 0) stop_signal_ = static_cast<int>(header.signal);
    laps.push_back(header.lap);
  }
  const double longest = std::ranges::max(laps, {}, &Pace::Lap::seconds).seconds;
  for (std::size_t worker = 0; worker < laps.size(); ++worker) {
    time_uses_[worker].working += laps[worker].seconds;
    time_uses_[worker].waiting += longest - laps[worker].seconds;
  }
  if (const auto slow = pace_.add(laps, patience_)) {
    voice_->note(fmt::format(
        "warning: {} is slow: it takes {:.1f} times as long as the others, who wait for it",
        name_of(slow->worker), slow->factor));
  }
}

int Fleet::run(const std::function<void()>& program,
               const std::function<void(int, const std::string&)>& report) {
  Error ending(0, "");
  try {
    std::exception_ptr failure;
    try {
      program();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    meet(Verb::finish, {}, [&](Header&) {
      if (failure) std::rethrow_exception(failure);
    });
  } catch (const SharedError& error) {
    ending = error;
  }
  voice_ = &silence_;
  if (transport_->rank() == 0) report(ending.exit_status(), ending.what());
  all_gather_values(*transport_, 0);  // mpirun would end worker 0 before its last words
  return ending.exit_status();
}

std::vector<std::string> Fleet::gather_any(
    const SpreadSlices& batch, const std::function<std::string(const std::any&)>& compute) {
  std::string own;  // each result behind its length
  const std::vector<Header> headers = meet(Verb::gather, batch, [&](Header& header) {
    const Share share = share_of(batch.count);
    std::vector<std::string> results(share.size());
    threads_->for_each(share.size(), [&](std::int64_t index) {
      results[index] = compute(batch.source->take(batch.batch, share.begin + index, batch.stays));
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
  const std::vector<Header> headers = meet(Verb::once, {}, [&](Header& header) {
    if (transport_->rank() == 0) result = work();
    header.size = std::ssize(result);
  });
  return transport_->size() == 1 ? result : share_payloads(headers, result).front();
}

std::vector<std::pair<std::string, std::string>> Fleet::ask_each(
    const std::function<std::string()>& work) {
  std::string own;
  const std::vector<Header> headers = meet(Verb::ask_each, {}, [&](Header& header) {
    own = work();
    header.size = std::ssize(own);
  });
  std::vector<std::pair<std::string, std::string>> answers;
  for (std::string& answer : share_payloads(headers, own))
    answers.emplace_back(name_of(answers.size()), std::move(answer));
  return answers;
}

}  // namespace bitflock
