#include "bitflock/kernels/instruction_set.h"

#include <gtest/gtest.h>

namespace bitflock::kernels {
namespace {

// Else the other tests would pass there on scalar code alone.
TEST(InstructionSet, IsNeonOnArm) {
#ifdef __aarch64__
  EXPECT_STRCASEEQ(instruction_set(), "NEON");
#else
  GTEST_SKIP() << "this CPU has " << instruction_set();
#endif
}

}  // namespace
}  // namespace bitflock::kernels
