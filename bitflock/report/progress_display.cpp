#include "bitflock/report/progress_display.h"

#include <fmt/format.h>

#include "bitflock/base/text.h"

namespace bitflock {
namespace {

// A bar that is wider than the terminal is cut off; wrapped, it could not be redrawn.
constexpr std::string_view kNoWrap = "\x1b[?7l";
constexpr std::string_view kWrap = "\x1b[?7h";

}  // namespace

void ProgressDisplay::begin(std::string_view activity, std::int64_t total, std::int64_t done) {
  activity_ = activity;
  unit_ = "images";
  total_ = total;
  done_before_ = done;
  began_ = shown_ = Clock::now();
}

void ProgressDisplay::advance(std::int64_t done, std::string_view detail) {
  using namespace std::chrono_literals;
  const auto now = Clock::now();
  const bool finished = done >= total_;
  if (!finished && (done <= done_before_ || now - shown_ < (terminal_ ? 100ms : 5s))) return;
  shown_ = now;
  const double elapsed = std::chrono::duration<double>(now - began_).count();
  const double rate = static_cast<double>(done - done_before_) / elapsed;
  const std::string time = finished
                               ? "took " + clock_time(elapsed)
                               : clock_time(static_cast<double>(total_ - done) / rate) + " left";
  const std::string figures =
      fmt::format("{}/{} {}, {:.{}f}/s, {}{}{}", done, total_, unit_, rate, rate < 100 ? 1 : 0,
                  time, detail.empty() ? "" : ", ", detail);
  if (finished || !terminal_) {
    note(fmt::format("{}: {}", activity_, figures));
    return;
  }
  constexpr std::int64_t kWidth = 16;
  show(fmt::format("{}{}{} [{:<{}}] {}{}", kClearLine, kNoWrap, activity_,
                   std::string(kWidth * done / total_, '='), kWidth, figures, kWrap));
}

void ProgressDisplay::note(std::string_view message) { show_line(message); }

}  // namespace bitflock
