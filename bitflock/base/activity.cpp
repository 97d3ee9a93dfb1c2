#include "bitflock/base/activity.h"

#include <fmt/format.h>

#include <atomic>
#include <map>
#include <mutex>

namespace bitflock {
namespace {

struct Board {
  std::mutex mutex;
  std::string what = "starting";
  std::map<std::uint64_t, std::string> file_uses;
  std::atomic<std::uint64_t> last_file_number = 0;
  std::atomic<std::uint64_t> moves = 0;
  std::atomic<std::uint64_t> turns = 0;
};

Board& board() {
  static Board only;
  return only;
}

}  // namespace

Activity current_activity() {
  const std::scoped_lock lock(board().mutex);
  Activity activity{.what = board().what, .moves = board().moves, .turns = board().turns};
  if (!board().file_uses.empty())
    std::tie(activity.file_number, activity.file_use) = *board().file_uses.begin();
  return activity;
}

void set_activity(std::string what) {
  const std::scoped_lock lock(board().mutex);
  board().what = std::move(what);
  count_move();
}

void count_move() { ++board().moves; }

Waiting::Waiting() {
  ++board().turns;
  count_move();
}

Waiting::~Waiting() {
  count_move();
  ++board().turns;
}

UsingFile::UsingFile(std::string_view verb, const std::filesystem::path& path)
    : number_(++board().last_file_number) {
  std::string use = fmt::format("{} '{}'", verb, path.native());
  const std::scoped_lock lock(board().mutex);
  board().file_uses.emplace(number_, std::move(use));
}

UsingFile::~UsingFile() {
  const std::scoped_lock lock(board().mutex);
  board().file_uses.erase(number_);
  count_move();
}

}  // namespace bitflock
