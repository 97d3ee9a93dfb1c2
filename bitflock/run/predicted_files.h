#pragma once

// What the tasks share that write files for each image.

#include <filesystem>
#include <functional>

#include "bitflock/fleet/fleet.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// A name for each of `count` things. Each starts as `spelling(index, 0)`, and all that share one
/// go on to their next spelling, so that none keeps a name that could be another's.
Names distinct_names(std::size_t count, int spellings,
                     const std::function<std::string(std::size_t, int)>& spelling);

/// The files' stems. Those that share one have their folders in front, and then their extensions.
Names distinct_stems(const Names& files);

/// Any worker may `make` an image's bytes, and one has them to `write`, in order.
void make_and_write(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make,
                    const std::function<void(std::int64_t, const std::string&)>& write,
                    Fleet& fleet, Progress& progress);

/// What `make` gives for each image, on every worker.
Names make_for_each(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make, Fleet& fleet,
                    Progress& progress);

/// Refuses to write into a folder that holds one of the files.
void require_no_input_in(const std::filesystem::path& folder, const Names& files);

}  // namespace bitflock
