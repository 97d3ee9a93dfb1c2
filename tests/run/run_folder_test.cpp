#include <gmock/gmock.h>

#include "bitflock/run/run_folder.h"
#include "tests/support.h"

namespace bitflock {
namespace {

class RunFolderOnDisk : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "run-XXXXXX";
    home = ::mkdtemp(pattern.data());
    make_output_folder(home / "checkpoint");
  }
  void TearDown() override { fs::remove_all(home); }

  fs::path home;
  Progress silence;
};

TEST_F(RunFolderOnDisk, KeepsTwoCheckpointsAndFallsBackToTheOlder) {
  RunFolder folder(home);
  for (const char* step : {"1", "2", "3"}) folder.save_checkpoint({{"step", step}});
  EXPECT_FALSE(fs::exists(home / "checkpoint/000000001.ckpt"));
  EXPECT_EQ(folder.load_checkpoint(silence).at("step"), "3");
  fs::resize_file(home / "checkpoint/000000003.ckpt", 10);
  EXPECT_EQ(folder.load_checkpoint(silence).at("step"), "2");
}

TEST_F(RunFolderOnDisk, ASuccessorReplacesARunOnlyAtItsEndAndSparesTheUsersFiles) {
  for (const char* name : {"model.onnx", "model.tidl.json", "notes.txt"})
    write_file(home / name, "old");
  RunFolder folder(home);
  EXPECT_THAT(error_of([&] { folder.require_free({}, {}, false); }), testing::HasSubstr("--force"));
  folder.begin(true, silence);
  write_file(folder.path() / "model.onnx", "new");
  EXPECT_EQ(read_file(home / "model.onnx", "model"), "old");
  folder.succeed();
  EXPECT_EQ(read_file(home / "model.onnx", "model"), "new");
  EXPECT_FALSE(fs::exists(home / "model.tidl.json"));
  EXPECT_TRUE(fs::exists(home / "notes.txt"));
}

}  // namespace
}  // namespace bitflock
