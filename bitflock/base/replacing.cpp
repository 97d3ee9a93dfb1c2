#include "bitflock/base/replacing.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include <ranges>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"

namespace bitflock {
namespace {

using Identity = std::pair<dev_t, ino_t>;

std::optional<Identity> identity_of(const fs::path& path) {
  const UsingFile use("looking for", path);
  struct stat facts{};
  if (::stat(path.c_str(), &facts) != 0) return std::nullopt;
  return Identity(facts.st_dev, facts.st_ino);
}

}  // namespace

bool is_taken(const fs::path& path) {
  const UsingFile use("looking for", path);
  std::error_code missing;
  return fs::exists(fs::symlink_status(path, missing));
}

fs::path partial_of(const fs::path& path) { return path.string() + std::string(kPartialSuffix); }

void require_replaceable(const std::vector<fs::path>& files,
                         const std::vector<std::string>& inputs) {
  std::map<Identity, fs::path> present;
  for (const fs::path& file : files) {
    if (std::error_code missing; fs::is_directory(file, missing))
      throw InputError("'{}' is a folder, where a file is to be written; give another --out",
                       file.string());
    if (const auto identity = identity_of(file)) present.emplace(*identity, file);
  }
  if (present.empty()) return;
  for (const std::string& input : inputs) {
    if (const auto identity = identity_of(input); identity && present.contains(*identity))
      throw InputError("the output would overwrite the input '{}'; give another --out", input);
  }
}

std::string some_of(const std::vector<fs::path>& files, const fs::path& folder) {
  constexpr std::size_t kShown = 12;
  std::vector<std::string> names;
  for (const fs::path& file : files | std::views::take(kShown))
    names.push_back(fmt::format("'{}'", file.lexically_relative(folder).string()));
  return fmt::format(
      "{}{}", fmt::join(names, ", "),
      files.size() > kShown ? fmt::format(" and {} more", files.size() - kShown) : "");
}

std::vector<std::string> inputs_of(const Job& job) {
  std::vector<std::string> inputs = job.inputs;
  inputs.insert(inputs.end(), {job.model, job.data, job.recipe});
  for (const SettingSpec& spec : setting_specs()) {
    if (spec.is_path() && job.settings.has(spec.key)) inputs.push_back(job.settings.text(spec.key));
  }
  return inputs;
}

void require_free_file(const Job& job, bool is_own) {
  const std::vector<fs::path> files = {job.out, partial_of(job.out)};
  require_replaceable(files, inputs_of(job));
  for (const fs::path& file : files | std::views::drop(is_own ? 1 : 0)) {
    if (!job.force && is_taken(file))
      throw InputError("'{}' exists already; give another --out, or --force to replace it",
                       file.string());
  }
}

void move_file(const fs::path& from, const fs::path& to) {
  const UsingFile use("writing", to);
  std::error_code error;
  fs::create_directories(to.parent_path(), error);
  fs::rename(from, to, error);
  // Its folder may be a link to another disk.
  if (error == std::errc::cross_device_link &&
      fs::copy_file(from, partial_of(to), fs::copy_options::overwrite_existing, error))
    fs::rename(partial_of(to), to, error);
  if (error) throw RunError("cannot write '{}': {}", to.string(), error.message());
}

}  // namespace bitflock
