#include "bitflock/tasks/prediction_record.h"

#include <array>

#include "bitflock/base/digest.h"
#include "bitflock/base/json.h"
#include "bitflock/base/text.h"
#include "bitflock/data/image.h"
#include "bitflock/data/listing.h"
#include "bitflock/graph/graph.h"

namespace bitflock {
namespace {

constexpr const char* kFile = ".bitflock-predicted";
constexpr const char* kKind = "prediction";

bool is_file(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(fs::symlink_status(path, missing));
}

std::string entry_for(const std::string& name, const std::string& content_digest) {
  return digest(content_digest + name);
}

Json json_in(const fs::path& file) { return Json::parse(read_file(file, kKind), nullptr, false); }

// True labels may lie under the same name, but they have no scores.
bool lists(const std::string& text, const Json& objects) {
  const Names rows = split(text, "\n");
  const auto is_of = [](const std::string& row, const Json& object) {
    return row.ends_with(fmt::format(" {:.6f}", object.at("score").get<double>()));
  };
  return rows.back().empty() &&
         std::equal(rows.begin(), rows.end() - 1, objects.begin(), objects.end(), is_of);
}

bool lists_all(const Json& coco, const Json& predictions) {
  Json expected = Json::array();
  Json found = Json::array();
  for (const Json& image : predictions) {
    for (const Json& object : image.value("objects", Json::array())) {
      const auto box = object.at("box").get<std::array<double, 4>>();
      expected.push_back({object.at("score"), {box[0], box[1], box[2] - box[0], box[3] - box[1]}});
    }
  }
  for (const Json& result : coco) {
    if (!result.contains("score") || !result.contains("bbox")) return false;
    found.push_back({result["score"], result["bbox"]});
  }
  return coco.is_array() && found == expected;
}

// A photo may too, but it has another header.
bool is_drawn(const std::string& bytes) {
  constexpr std::size_t kHeaderAndTable = 89;
  static const std::string start = encode_jpeg(Image::blank(1, 1, 3)).substr(0, kHeaderAndTable);
  return bytes.starts_with(start);
}

// Those that are there, and for boxes as the entry has them.
Names files_of(const Json& entry, const std::string& stem, const fs::path& folder) {
  auto files = entry.value("files", std::map<std::string, std::string>{});
  if (files.empty() && entry.contains("bpp")) files = codec_files(stem);
  const bool has_boxes = entry.contains("objects");
  if (files.empty() && has_boxes) files = box_files(stem, entry.at("image").get<std::string>());
  Names names;
  for (const auto& [kind, name] : files) {
    if (!is_file(folder / name)) continue;
    const std::string bytes = has_boxes ? read_file(folder / name, kKind) : "";
    if (!has_boxes || (kind == "pictures" ? is_drawn(bytes) : lists(bytes, entry["objects"])))
      names.push_back(name);
  }
  return names;
}

}  // namespace

PredictionRecord::PredictionRecord(fs::path folder) : folder_(std::move(folder)) {
  if (is_file(folder_ / kFile)) {
    for (const std::string& line : split(read_file(folder_ / kFile, kKind), "\n"))
      entries_.insert(line);
  } else if (is_file(folder_ / kPredictionsFile)) {
    try {
      infer();
    } catch (const Json::exception&) {  // then it is someone else's
      entries_.clear();
      unsaved_.clear();
    }
  }
}

// predictions.json is written after each image's files, so a newer one has been changed.
void PredictionRecord::infer() {
  const Json json = json_in(folder_ / kPredictionsFile);
  if (json.at("format") != 1) return;
  const auto take = [&](const std::string& name) {
    add(name, digest_of_file(folder_ / name, kKind));
  };
  const auto written = fs::last_write_time(folder_ / kPredictionsFile);
  std::map<std::string, int> uses;
  for (const Json& entry : json.at("predictions")) {
    std::string stem = fs::path(entry.at("image").get<std::string>()).stem();
    if (const int number = ++uses[stem]; number > 1) stem += fmt::format("_{}", number);
    for (const std::string& name : files_of(entry, stem, folder_)) {
      if (fs::last_write_time(folder_ / name) <= written) take(name);
    }
  }
  if (is_file(folder_ / "coco.json") &&
      lists_all(json_in(folder_ / "coco.json"), json["predictions"]))
    take("coco.json");
  take(kPredictionsFile);
}

bool PredictionRecord::has(const std::string& name) const {
  return !entries_.empty() && is_file(folder_ / name) &&
         entries_.contains(entry_for(name, digest_of_file(folder_ / name, kKind)));
}

void PredictionRecord::add(const std::string& name, const std::string& content_digest) {
  const std::string entry = entry_for(name, content_digest);
  if (entries_.insert(entry).second) unsaved_ += entry + "\n";
}

// By appending, since several commands may write into one folder at once.
void PredictionRecord::save() const { append_to_file(folder_ / kFile, unsaved_); }

std::map<std::string, std::string> box_files(const std::string& stem, const fs::path& image) {
  return {{"pictures", fmt::format("pictures/{}.jpg", stem)},
          {"yolo", fmt::format("yolo/{}.txt", stem)},
          {"xview", fmt::format("xview/{}{}.txt", stem, image.extension().string())}};
}

std::map<std::string, std::string> codec_files(const std::string& stem) {
  return {{"picture", fmt::format("pictures/{}.png", stem)},
          {"bits", fmt::format("pictures/{}.bits.png", stem)}};
}

}  // namespace bitflock
