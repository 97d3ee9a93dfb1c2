#pragma once

namespace bitflock {

/// The cores that fall to this process, if `local_workers` share the host. At least one.
int cores_for_worker(int local_workers);

}  // namespace bitflock
