#pragma once

// The one rule for all that a command writes: no input is replaced, and nothing else of the user's
// without --force.

#include "bitflock/base/files.h"
#include "bitflock/base/job.h"

namespace bitflock {

/// Also true of a link that leads nowhere.
bool is_taken(const fs::path& path);

/// Where `write_file` keeps the content until it is whole.
fs::path partial_of(const fs::path& path);

/// Refuses `files` that cannot be replaced even by force: folders, and the `inputs`.
void require_replaceable(const std::vector<fs::path>& files,
                         const std::vector<std::string>& inputs);

/// The first few by their names within the folder, and the number of the others.
std::string some_of(const std::vector<fs::path>& files, const fs::path& folder);

/// The job's model, and the files that it names beside it.
std::vector<std::string> inputs_of(const Job& job);

/// For a job whose `out` is one file. Without --force it must be new, or else `is_own`.
void require_free_file(const Job& job, bool is_own = false);

/// Replaces `to` in one step, and makes its folder.
void move_file(const fs::path& from, const fs::path& to);

}  // namespace bitflock
