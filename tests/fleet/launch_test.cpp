#include <gmock/gmock.h>

#include "bitflock/base/random.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/message.h"
#include "bitflock/fleet/mpirun.h"
#include "tests/support.h"

namespace bitflock {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Messages, AnyBytesArriveWholeHoweverTheStreamIsCut) {
  Random random(Key(1));
  std::vector<Message> sent;
  std::string stream;
  for (int count = 0; count < 200; ++count) {
    std::string body(random.below(40), '\0');
    for (char& byte : body) byte = static_cast<char>(random.below(256));
    stream += sent.emplace_back(Message{Topic::text, body}).framed() + "x";
  }
  MessageReader reader;
  std::vector<Message> received;
  for (std::size_t at = 0, length = 0; at < stream.size(); at += length) {
    length = 1 + random.below(30);
    std::ranges::copy(reader.read(stream.substr(at, length)), std::back_inserter(received));
  }
  EXPECT_EQ(received, sent);
  EXPECT_EQ(reader.other_text(), std::string(200, 'x'));
}

TEST(Messages, OneInsideAnotherSpoilsNeither) {
  const Message outer{Topic::result, "a long result"};
  const Message inner{Topic::pulse, "1"};
  EXPECT_THAT(MessageReader().read(outer.framed().insert(6, inner.framed())),
              ElementsAre(inner, outer));
}

TEST(MpirunReport, NamesAWorkerThatDiedWhileOthersWereStarted) {
  const MpirunReport report = MpirunReport::of(
      "[a:7] [[9,0],0] ACTIVATE PROC [[9,1],0] STATE RUNNING AT odls.c:1\n"
      "[a:7] [[9,0],0] ACTIVATE PROC [[9,1],12] STATE ABORTED BY SIGNAL AT odls.c:2\n"
      "-----\nthe job has been aborted.\n");
  EXPECT_EQ(report.killed_worker, 12);
  EXPECT_EQ(report.excerpt, "\n  the job has been aborted.");
}

TEST(Hosts, AreMergedAndThisOneComesFirst) {
  EXPECT_THAT(parse_hosts("n1.test:4, 10.0.0.2,n1.test:1," + host_name() + ":2"),
              ElementsAre(Host{host_name(), 2}, Host{"n1.test", 5}, Host{"10.0.0.2", 1}));
}

TEST(Hosts, ThatAShellOrSshWouldMisreadAreRefused) {
  for (const char* list : {"a:0", "a:x", "a:1:2", ":2", "a,,b", "-v", "a;b", "a b", "a:4097"})
    EXPECT_THAT(error_of([&] { parse_hosts(list); }), HasSubstr("--hosts")) << list;
}

}  // namespace
}  // namespace bitflock
