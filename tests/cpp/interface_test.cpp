// The public C++ interface, linked into one program with the internals that share its names.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "cpp/include/bitflock/bitflock.h"

namespace bitflock {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Interface : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder); }
  void TearDown() override { fs::remove_all(folder); }

  static Job job_for(const std::string& command) {
    const fs::path fixtures = fs::path(__FILE__).parent_path() / "../fixtures/format-1";
    return {.command = command,
            .model = fixtures / "float.onnx",
            .data = fixtures / "data",
            .flags = {"--device", "cpu"},
            .program = fs::read_symlink("/proc/self/exe").replace_filename("bitflock")};
  }

  static std::pair<int, std::string> failure_of(const Job& job) {
    try {
      run(job);
    } catch (const Error& error) {
      return {error.exit_status(), error.what()};
    }
    return {};
  }

  fs::path folder = fs::temp_directory_path() / ("interface-" + std::to_string(::getpid()));
};

TEST_F(Interface, RunsARecipeAndScoresItsResult) {
  std::ofstream(folder / "recipe.yaml") << "stages: [calibrate]\n";
  Job job = job_for("run");
  job.inputs = {folder / "recipe.yaml"};
  job.out = folder / "run";
  job.settings = {{"eval.images", "2"}, {"data.normalize", "unit"}};
  const Result made = run(job);
  EXPECT_EQ(made.metrics.at("images"), 2);
  EXPECT_THAT(made.json, HasSubstr("\"baseline\""));

  Job resuming = job_for("resume");
  resuming.out = job.out;
  EXPECT_EQ(run(resuming).json, made.json);

  Job scoring = job_for("eval");
  scoring.model = job.out / "model.onnx";
  scoring.settings = job.settings;
  EXPECT_EQ(run(scoring).metrics.at("top1"), made.metrics.at("top1"));
}

TEST_F(Interface, ReplacesAFileOnlyByForce) {
  Job job = job_for("predict");
  job.inputs = {std::exchange(job.data, {}) / "val"};
  job.settings = {{"data.mean", "0"}, {"data.std", "1"}};
  job.out = folder;
  std::ofstream(folder / "predictions.json") << "mine";
  EXPECT_THAT(failure_of(job), testing::Pair(2, HasSubstr("--force")));
  job.force = true;
  EXPECT_EQ(failure_of(job).first, 0);
}

TEST_F(Interface, ReturnsWhatVerifyFinds) {
  Job job;
  job.command = "verify";
  job.inputs = {"run"};
  job.program = folder / "program";
  std::ofstream(job.program) << "#!/bin/sh\n[ \"$*\" = 'verify ./run --json' ] && "
                             << R"(echo '{"metrics": {"top1": 75}}')";
  fs::permissions(job.program, fs::perms::owner_all);
  EXPECT_EQ(run(job).metrics.at("top1"), 75);
}

TEST_F(Interface, SaysWhatEndedAJob) {
  Job job = job_for("eval");
  job.program = folder / "program";
  EXPECT_THAT(failure_of(job), testing::Pair(1, HasSubstr("cannot run")));

  const auto failure_after = [&](const char* script) {
    std::ofstream(job.program) << "#!/bin/sh\n" << script;
    fs::permissions(job.program, fs::perms::owner_all);
    return failure_of(job);
  };
  EXPECT_THAT(failure_after("printf 'note\\nstopped by SIGINT\\n  continue\\n' >&2; exit 130"),
              testing::Pair(130, "stopped by SIGINT\n  continue"));
  EXPECT_THAT(failure_after("kill -9 $$"), testing::Pair(137, HasSubstr("signal 9")));
}

}  // namespace
}  // namespace bitflock
