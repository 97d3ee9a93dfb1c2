#pragma once

#include <cstdint>
#include <string_view>

namespace bitflock {

/// Where work reports how it is going. This base class discards everything.
class Progress {
 public:
  virtual ~Progress() = default;
  /// Starts an activity over `total` images, of which some may be `done`; it ends when all are.
  virtual void begin(std::string_view /*activity*/, std::int64_t /*total*/, std::int64_t /*done*/) {
  }
  /// For the activity that has just begun, if it does not count images.
  virtual void count_in(std::string_view /*unit*/) {}
  virtual void advance(std::int64_t /*done*/, std::string_view /*detail*/) {}
  /// Something the user should know, on a line of its own.
  virtual void note(std::string_view /*message*/) {}
};

}  // namespace bitflock
