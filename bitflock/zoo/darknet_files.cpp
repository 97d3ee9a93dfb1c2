// Finds the files that make up a Darknet model.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "bitflock/base/activity.h"
#include "bitflock/base/text.h"
#include "bitflock/data/listing.h"
#include "bitflock/zoo/darknet.h"

namespace bitflock {
namespace {

constexpr std::uint64_t kLongestCfg = 1U << 20U;

bool is_cfg(std::string_view name) { return lower_case(name).ends_with(".cfg"); }
bool is_names(std::string_view name) {
  return lower_case(name).ends_with(".names") || fs::path(name).filename() == "classes.txt";
}

// Backbones are named as darknet53.conv.74 is.
bool is_weights(std::string_view name) {
  const std::string lower = lower_case(name);
  return lower.ends_with(".weights") || fs::path(lower).stem().extension() == ".conv";
}

// The one with the same stem; else one of which a name starts the other; else the only one. Empty
// if there is none.
std::string partner_of(const fs::path& file, IsSample is_kind, const char* advice) {
  const Names all = entries_of(file.has_parent_path() ? file.parent_path() : ".", is_kind).samples;
  const std::string stem = file.stem();
  Names same;
  Names alike;
  for (const std::string& other : all) {
    const std::string other_stem = fs::path(other).stem();
    if (other_stem == stem) same.push_back(other);
    if (other_stem.starts_with(stem) || stem.starts_with(other_stem)) alike.push_back(other);
  }
  for (const Names& found : {same, alike, all}) {
    if (found.size() > 1)
      throw InputError("several files could belong to '{}': {}; {}", file.string(),
                       fmt::join(found, ", "), advice);
    if (found.size() == 1) return found[0];
  }
  return "";
}

void name_classes(Graph& graph, const fs::path& cfg_file, std::int64_t classes) {
  std::vector<Names> fitting;
  for (const std::string& file :
       entries_of(cfg_file.has_parent_path() ? cfg_file.parent_path() : ".", is_names).samples) {
    Names names = split(read_text(file, "class list"), "\r\n");
    std::erase(names, "");
    if (std::ssize(names) != classes) continue;
    const bool is_own = fs::path(file).stem() == cfg_file.stem();
    if (is_own) fitting.clear();
    fitting.push_back(std::move(names));
    if (is_own) break;
  }
  if (fitting.size() == 1) graph.metadata["bitflock.classes"] = nlohmann::json(fitting[0]).dump();
}

}  // namespace

bool is_darknet_file(const fs::path& path) {
  return is_cfg(path.native()) || (is_weights(path.native()) && path.extension() != ".onnx");
}

Graph read_darknet(const fs::path& path) {
  const UsingFile use("reading", path);
  size_of_file(path, "model");
  const bool cfg_given = is_cfg(path.native());
  const std::string cfg_file =
      cfg_given ? path.string() : partner_of(path, is_cfg, "give the cfg the name of the weights");
  if (cfg_file.empty())
    throw InputError("the Darknet weights '{}' need their .cfg file beside them", path.string());
  if (size_of_file(cfg_file, "model") > kLongestCfg)
    throw InputError("'{}' is longer than the limit of 1 MiB for a Darknet cfg", cfg_file);
  const std::vector<CfgSection> cfg =
      parse_cfg(decode_text(read_file(cfg_file, "model")), cfg_file);
  const std::string weights =
      cfg_given ? partner_of(path, is_weights, "give the weights as the model") : path.string();
  Graph graph = build_darknet(cfg, weights.empty() ? "" : read_file(weights, "weights"), weights,
                              Key(0).with(Purpose::initialize));
  name_classes(graph, cfg_file,
               std::ranges::find(cfg, "yolo", &CfgSection::kind)->integer("classes", 20));
  return graph;
}

}  // namespace bitflock
