#pragma once

// Work on whole images, shared among the workers.

#include "bitflock/fleet/fleet.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Any worker may `make` an image's bytes, and one has them to `write`, in order.
void make_and_write(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make,
                    const std::function<void(std::int64_t, const std::string&)>& write,
                    Fleet& fleet, Progress& progress);

/// What `make` gives for each image, on every worker.
Names make_for_each(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make, Fleet& fleet,
                    Progress& progress);

}  // namespace bitflock
