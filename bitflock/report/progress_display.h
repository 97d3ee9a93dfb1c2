#pragma once

#include <chrono>

#include "bitflock/base/progress.h"
#include "bitflock/fleet/console.h"

namespace bitflock {

/// A bar that is redrawn on a terminal; elsewhere a plain line now and then.
class ProgressDisplay : public Progress {
 public:
  void begin(std::string_view activity, std::int64_t total, std::int64_t done) override;
  void count_in(std::string_view unit) override { unit_ = unit; }
  void advance(std::int64_t done, std::string_view detail) override;
  void note(std::string_view message) override;

 private:
  using Clock = std::chrono::steady_clock;

  bool terminal_ = messages_go_to_terminal();
  std::string activity_;
  std::string unit_;
  std::int64_t total_ = 0;
  std::int64_t done_before_ = 0;
  Clock::time_point began_;
  Clock::time_point shown_;
};

}  // namespace bitflock
