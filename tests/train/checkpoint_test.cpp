#include "bitflock/train/checkpoint.h"

#include <gmock/gmock.h>

#include <fstream>

#include "tests/support.h"

namespace bitflock {
namespace {

TEST(Checkpoint, EveryChangedMissingOrAddedByteIsFound) {
  const fs::path path = fs::path(testing::TempDir()) / fmt::format("bitflock-{}.ckpt", ::getpid());
  const State state = {{"empty", ""}, {"lines", "a\nb\n"}, {"zeros", std::string(9, '\0')}};
  write_checkpoint(path, state);
  EXPECT_EQ(read_checkpoint(path), state);

  const std::string whole = read_file(path, "checkpoint");
  const auto expect_damaged = [&](const std::string& bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
    EXPECT_THAT(error_of([&] { read_checkpoint(path); }), testing::HasSubstr("is damaged"));
  };
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] = static_cast<char>(changed[at] ^ (1 << (at % 8)));
    expect_damaged(changed);
    expect_damaged(whole.substr(0, at));
  }
  expect_damaged(whole + "x");
  fs::remove(path);
}

}  // namespace
}  // namespace bitflock
