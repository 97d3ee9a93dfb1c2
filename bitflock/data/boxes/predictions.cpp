#include "bitflock/data/boxes/predictions.h"

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/json_records.h"

namespace bitflock {
namespace {

struct Record {
  bool is_ours = false;
  std::set<std::string> map_folders;
  std::set<fs::path> input_folders;
};

Record read_record(const fs::path& file) {
  Record record;
  try {
    for_each_record(file, read_file(file, "predictions"), [&](const JsonRecord& entry) {
      if (entry.list != "predictions" || !entry.has("image")) return;
      record.is_ours = true;
      record.input_folders.insert(fs::path(entry.text("image")).lexically_normal().parent_path());
      if (!entry.has("files")) return;
      for (const auto& map : entry.value.at("files").items()) record.map_folders.insert(map.key());
    });
  } catch (const InputError&) {
    return {};  // another tool's file of that name
  }
  return record;
}

// True labels have no score.
bool has_scored_rows(const std::string& file) {
  constexpr std::size_t kFields = 6;
  if (!file.ends_with(".txt")) return false;
  const std::string text = read_file(file, "label file");
  return text.empty() || split(text.substr(0, text.find('\n')), " ").size() == kFields;
}

// Inputs are recorded as they were typed, in a working folder that is not known.
bool may_be(const fs::path& typed, const fs::path& folder) {
  std::error_code missing;
  return fs::equivalent(typed, folder, missing) ||
         (typed.is_relative() && folder.native().ends_with("/" + typed.native())) ||
         (typed.filename() == folder.filename() && !fs::exists(typed, missing) &&
          typed.parent_path().filename() == folder.parent_path().filename());
}

// The user's own folders may have the same names.
bool is_predicted(const fs::path& folder, const Record& record) {
  const std::string name = folder.filename();
  if (record.map_folders.contains(name)) return true;
  if (name != "pictures" && name != "yolo" && name != "xview") return false;
  const FolderEntries inner = entries_of(folder, is_image_file);
  if (!inner.folders.empty()) return false;
  if (name != "pictures")
    return inner.samples.empty() && std::ranges::all_of(inner.others, has_scored_rows);
  const auto is_label = [](const std::string& file) {
    return file.ends_with(".txt") || file.ends_with(".xml") || file.ends_with(".json");
  };
  return std::ranges::none_of(inner.others, is_label) &&
         std::ranges::none_of(record.input_folders,
                              [&](const fs::path& typed) { return may_be(typed, folder); });
}

}  // namespace

std::set<std::string> predicted_folders(const fs::path& folder, const FolderEntries& entries) {
  const fs::path file = folder / kPredictionsFile;
  if (entries.folders.empty() || std::ranges::count(entries.others, file.native()) == 0) return {};
  const Record record = read_record(file);
  std::set<std::string> predicted;
  for (const std::string& inner : entries.folders) {
    if (record.is_ours && is_predicted(inner, record)) predicted.insert(inner);
  }
  return predicted;
}

}  // namespace bitflock
