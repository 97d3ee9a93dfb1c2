#pragma once

namespace bitflock::kernels {

/// The one that the vector kernels choose on this CPU, by Highway's name for it.
const char* instruction_set();

}  // namespace bitflock::kernels
