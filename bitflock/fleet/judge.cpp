#include "bitflock/fleet/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace bitflock {

using enum Beat::State;

Limits Limits::of(const Settings& settings) {
  return {settings.real("fleet.timeout"), settings.real("fleet.stall")};
}

double Limits::beat_interval(int workers) const {
  return std::min(timeout / 5, std::max(0.5, 0.01 * workers));
}

double Limits::start_up() const { return std::max(timeout, 30.0); }

std::string worker_name(int worker, std::string_view host) {
  return fmt::format("worker {} on {}", worker, host);
}

std::string silence_verdict(const std::string& worker, double seconds, std::string_view doing,
                            std::int64_t more) {
  return fmt::format(
      "{} fell silent while {}, and is frozen or cut off: no sign of life in {:g} s "
      "(fleet.timeout){}",
      worker, doing, seconds, more > 0 ? fmt::format("; nor from {} more", more) : "");
}

Judge::Judge(int own, std::vector<std::string> hosts) : own_(own) {
  for (std::string& host : hosts) {
    Beat& beat = workers_.emplace_back(Worker{std::move(host)}).beat;
    std::ranges::copy(std::string_view("starting"), beat.doing.begin());
  }
}

std::string Judge::name(int worker) const { return worker_name(worker, workers_[worker].host); }

void Judge::hear(int worker, const Beat& beat) {
  workers_[worker].beat = beat;
  workers_[worker].beat.doing.back() = '\0';
  workers_[worker].silence = 0;
}

void Judge::tick(double seconds, const Activity& activity) {
  for (Worker& worker : workers_) worker.silence += seconds;
  const bool same_file = activity.file_number != 0 && activity.file_number == activity_.file_number;
  seconds_on_file_ = same_file ? seconds_on_file_ + seconds : 0;
  doing_ = same_file ? fmt::format("{} ({})", activity.what, activity.file_use) : activity.what;

  const auto age = [&](bool same, float before) {
    return same ? before + static_cast<float>(seconds) : 0;
  };
  Beat beat{activity.waiting() ? waiting : working,
            age(activity.turns == activity_.turns, own_beat().seconds_in_state),
            age(activity.moves == activity_.moves, own_beat().seconds_still)};
  doing_.copy(beat.doing.data(), beat.doing.size());
  hear(own_, beat);
  activity_ = activity;
}

std::optional<std::string> Judge::verdict(const Limits& limits) const {
  if (std::ranges::any_of(workers_, [](const Worker& w) { return w.beat.state == ending; }))
    return "";
  const Beat& own = own_beat();
  if (seconds_on_file_ > limits.stall ||
      (own.state == working && own.seconds_still > limits.stall)) {
    return fmt::format(
        "{} is stuck while {}: no progress in {:g} s; if it is only slow, raise "
        "fleet.stall",
        name(own_), doing_, limits.stall);
  }
  if (auto silent = verdict_on_silence(limits)) return silent;
  const auto waits_in_vain = [&](const Worker& worker) {
    return worker.beat.state == waiting && worker.beat.seconds_still > limits.stall;
  };
  if (!std::ranges::all_of(workers_, waits_in_vain)) return std::nullopt;
  return fmt::format(
      "{} and all others have waited for each other's data for {:g} s (fleet.stall) while {}; "
      "check the network with 'bitflock doctor'",
      name(own_), limits.stall, doing_);
}

std::optional<std::string> Judge::verdict_on_silence(const Limits& limits) const {
  std::vector<int> quiet;
  bool hears_earlier_worker = false;
  for (int worker = 0; worker < worker_count(); ++worker) {
    if (workers_[worker].beat.state == leaving) continue;
    const bool is_quiet = workers_[worker].silence > limits.timeout / 2;
    if (is_quiet) quiet.push_back(worker);
    hears_earlier_worker |= !is_quiet && worker < own_;
  }
  // The best witness speaks first: a launcher, which hears every worker directly, and after it
  // the first worker of the larger side of a split.
  const bool gives_way = hears_earlier_worker || 2 * std::ssize(quiet) > worker_count();
  const auto lost = std::ranges::find_if(quiet, [&](int worker) {
    return workers_[worker].silence > limits.timeout + (gives_way ? 2 : 1);
  });
  if (lost == quiet.end()) return std::nullopt;
  const std::string verdict = silence_verdict(
      name(*lost), limits.timeout, workers_[*lost].beat.doing.data(), std::ssize(quiet) - 1);
  const std::string& host = workers_[own_].host;
  return workers_[*lost].host == host ? verdict : fmt::format("{}, as seen from {}", verdict, host);
}

std::optional<std::string> Judge::warning(const Limits& limits) {
  const auto has_long_been = [&](Beat::State state, const Worker& worker) {
    return worker.beat.state == state && worker.beat.seconds_in_state > limits.timeout &&
           worker.silence < limits.timeout / 2;
  };
  if (own_ != 0 ||
      std::ranges::none_of(workers_, [&](const Worker& w) { return has_long_been(waiting, w); })) {
    return std::nullopt;
  }
  for (int number = 0; number < worker_count(); ++number) {
    Worker& worker = workers_[number];
    if (!has_long_been(working, worker) || std::exchange(worker.warned_of, true)) continue;
    return fmt::format("warning: {} is slow: the others have waited {:g} s for it while it is {}",
                       name(number), limits.timeout, worker.beat.doing.data());
  }
  return std::nullopt;
}

}  // namespace bitflock
