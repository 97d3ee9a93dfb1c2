#include "bitflock/kernels/instruction_set.h"

#include "bitflock/kernels/targets.h"

#include <hwy/targets.h>

namespace bitflock::kernels {

const char* instruction_set() {
  return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front());
}

}  // namespace bitflock::kernels
