#pragma once

#include <chrono>
#include <ostream>
#include <string>

#include "bitflock/base/progress.h"

namespace bitflock {

/// A bar that is redrawn on a terminal; elsewhere a plain line now and then.
class ProgressDisplay : public Progress {
 public:
  ProgressDisplay(std::ostream& out, bool terminal) : out_(out), terminal_(terminal) {}

  void begin(std::string_view activity, std::int64_t total) override;
  void advance(std::int64_t done, std::string_view detail) override;
  void note(std::string_view message) override;

 private:
  using Clock = std::chrono::steady_clock;

  std::ostream& out_;
  bool terminal_;
  std::string activity_;
  std::int64_t total_ = 0;
  Clock::time_point began_;
  Clock::time_point shown_;
  bool bar_on_screen_ = false;
};

}  // namespace bitflock
