#pragma once

// What this process is doing. Work notes it here, and the watch reads it, to tell slow from stuck
// and to say where a worker was lost.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace bitflock {

struct Activity {
  std::string what;               // such as "training step 12"
  std::string file_use;           // the oldest still going on, such as "reading 'a.png'"
  std::uint64_t file_number = 0;  // tells one use from the next; 0 without any
  std::uint64_t moves = 0;        // grows as long as work gets done
  std::uint64_t turns = 0;        // between working and waiting for other workers

  [[nodiscard]] bool waiting() const { return turns % 2 == 1; }
};

Activity current_activity();

/// `what` must read well after "while".
void set_activity(std::string what);
/// Says that some piece of work has ended.
void count_move();

/// Lives while this worker waits for others, which is no sign that it is stuck.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

/// Lives while a thread uses a file, which may block for ever on a lost disk or server.
class UsingFile {
 public:
  UsingFile(std::string_view verb, const std::filesystem::path& path);
  UsingFile(const UsingFile&) = delete;
  UsingFile& operator=(const UsingFile&) = delete;
  ~UsingFile();

 private:
  std::uint64_t number_;
};

}  // namespace bitflock
