#include <gmock/gmock.h>

#include "bitflock/fleet/judge.h"
#include "bitflock/fleet/pace.h"
#include "bitflock/fleet/roll.h"

namespace bitflock {
namespace {

using testing::HasSubstr;
using testing::Optional;
using enum Beat::State;

constexpr Limits kLimits{.timeout = 10, .stall = 100};

// Worker 0 of three, second by second.
struct Watched {
  Judge judge{0, {"a", "b", "c"}};
  Activity own{.what = "training step 7"};
  std::map<int, Beat> beating = {{1, {}}, {2, {}}};

  std::optional<std::string> pass(int seconds, bool moving = true) {
    for (int second = 0; second < seconds; ++second) {
      own.moves += moving ? 1 : 0;
      judge.tick(1, own);
      for (const auto& [worker, beat] : beating) judge.hear(worker, beat);
    }
    return judge.verdict(kLimits);
  }
};

TEST(Judge, NamesASilentWorkerWithWhatItLastDid) {
  Watched scene;
  scene.beating[2].doing = {"scoring"};
  EXPECT_EQ(scene.pass(1000), std::nullopt);
  scene.beating.erase(2);
  EXPECT_EQ(scene.pass(10), std::nullopt);
  EXPECT_THAT(scene.pass(2), Optional(HasSubstr("worker 2 on c fell silent while scoring")));
}

TEST(Judge, AWorkerThatHasLeftIsNotMissed) {
  Watched scene;
  scene.beating[1].state = leaving;
  scene.pass(1);
  scene.beating.erase(1);
  EXPECT_EQ(scene.pass(1000), std::nullopt);
}

TEST(Judge, WaitingForABusyWorkerIsOneWarningAndNoFault) {
  Watched scene;
  scene.own.turns = 1;
  scene.beating[1] = {.state = working, .seconds_in_state = 500};
  scene.beating[2] = {.state = waiting, .seconds_in_state = 500, .seconds_still = 500};
  EXPECT_EQ(scene.pass(500, false), std::nullopt);
  EXPECT_THAT(scene.judge.warning(kLimits), Optional(HasSubstr("worker 1 on b is slow")));
  EXPECT_EQ(scene.judge.warning(kLimits), std::nullopt);

  scene.beating[1] = scene.beating[2];
  EXPECT_THAT(scene.pass(1, false), Optional(HasSubstr("waited for each other")));
}

TEST(Judge, OneFileThatNeverAnswersIsAStallEvenIfOtherWorkMoves) {
  Watched scene;
  scene.own.file_use = "reading 'a.png'";
  scene.own.file_number = 1;
  EXPECT_EQ(scene.pass(90), std::nullopt);
  scene.own.file_number = 2;
  EXPECT_EQ(scene.pass(90), std::nullopt);
  EXPECT_THAT(scene.pass(20), Optional(HasSubstr("stuck while training step 7 (reading 'a.png')")));
}

TEST(Judge, WorkWithoutProgressIsAStall) {
  Watched scene;
  EXPECT_EQ(scene.pass(90, false), std::nullopt);
  EXPECT_THAT(scene.pass(20, false), Optional(HasSubstr("worker 0 on a is stuck")));
}

TEST(Pace, NamesASteadyStragglerOnceButNotAWorkerWithMoreSlices) {
  Pace pace;
  std::vector<int> named;
  for (int batch = 0; batch < 100; ++batch) {
    const std::vector<Pace::Lap> laps = {{0, 0}, {1, 0.1}, {1, 0.4}, {4, 0.4}};
    if (const auto slow = pace.add(laps, 10)) named.push_back(slow->worker);
  }
  EXPECT_THAT(named, testing::ElementsAre(2));
}

TEST(Roll, GivesAWorkerLongerToStartUnlessItIsSeenFrozen) {
  Roll roll({2, {{"a", 1}, {"b", 1}}}, kLimits);
  roll.tick(15);
  roll.hear("0\n10\na\nstarting");
  EXPECT_EQ(roll.verdict(false), std::nullopt);
  EXPECT_THAT(roll.verdict(true), Optional(HasSubstr("worker 1 on b fell silent while starting")));
}

}  // namespace
}  // namespace bitflock
