#pragma once

#include <malloc.h>

#include <limits>

namespace bitflock {

/// Each slice frees what the next one needs. Handing that back to the system, as glibc does with
/// large blocks, would cost a page fault for every 4 kB.
inline void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  ::mallopt(M_MXFAST, 0);          // small freed blocks would keep large ones apart
  ::mallopt(M_TOP_PAD, 64 << 20);  // so that a thread's emptied heaps stay mapped too
}

/// Between two kinds of work, since one thread cannot use what lies free in another's heap.
inline void return_freed_memory() { ::malloc_trim(0); }

}  // namespace bitflock
