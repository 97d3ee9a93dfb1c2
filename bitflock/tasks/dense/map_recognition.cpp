#include "bitflock/tasks/dense/map_recognition.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"
#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

// Logits of so few channels could as well be a picture, depths or a flow.
bool may_be_other_than_classes(const DenseHead& head) {
  return !head.probabilities && head.channels <= 3;
}

// By the output's name, else by the targets that fit it, else by its shape.
std::optional<MapKind> kind_of(const DenseHead& head, const std::string& output, const Names& roles,
                               bool is_alone) {
  const auto is_named = [&](std::string_view word) {
    return lower_case(output).find(word) != std::string::npos;
  };
  const auto in_data = [&](MapKind kind) { return std::ranges::count(roles, name_of(kind)) > 0; };
  if (is_named("motion")) return MapKind::motion;
  if (is_named("seg")) return MapKind::segmentation;
  if (head.channels == 1 && is_named("depth") && !is_named("depthtospace")) return MapKind::depth;
  std::vector<MapKind> fitting;
  if (head.channels == 1 && in_data(MapKind::depth) && (!head.probabilities || roles.size() == 1))
    fitting.push_back(MapKind::depth);
  if ((head.channels == 1 || head.channels == 3) && in_data(MapKind::image))
    fitting.push_back(MapKind::image);
  if (in_data(MapKind::segmentation)) {
    fitting.push_back(MapKind::segmentation);
  } else if (head.channels <= 2 && in_data(MapKind::motion)) {
    fitting.push_back(MapKind::motion);
  }
  // Beside other heads, the masks are for one with more channels.
  if (fitting.size() == 1 || (!fitting.empty() && !is_alone)) return fitting[0];
  if (!fitting.empty() || may_be_other_than_classes(head)) return std::nullopt;
  return MapKind::segmentation;
}

}  // namespace

std::vector<DenseHead> maps_among(const Graph& graph, const Tensors& outputs, Size input,
                                  bool input_is_nhwc) {
  std::vector<DenseHead> heads;
  for (const std::string& name : network_outputs(graph)) {
    const std::optional<DenseHead> head =
        DenseHead::of(graph, name, outputs[heads.size()], input, input_is_nhwc);
    if (!head) return {};
    heads.push_back(*head);
  }
  return heads;
}

bool looks_like_segmenter(const std::vector<DenseHead>& heads) {
  return std::ranges::all_of(heads, [](const DenseHead& head) {
    return head.size == head.input && head.channels != 3 && !may_be_other_than_classes(head);
  });
}

double fill_depth_scale(Settings& settings) {
  settings.fill("data.depth_scale", "256");
  return settings.real("data.depth_scale");
}

std::vector<DenseHead> listed_heads(const Settings& settings) {
  std::vector<DenseHead> heads;
  if (!settings.has("dense.heads")) return heads;
  for (const std::string& entry : settings.list<std::string>("dense.heads")) {
    const DenseHead head = DenseHead::parse(entry);
    if (std::ranges::count(heads, head.name, &DenseHead::name) > 0)
      throw InputError("dense.heads has two called '{}'; name one, as in lanes={}", head.name,
                       name_of(head.kind));
    heads.push_back(head);
  }
  if (heads.empty()) throw InputError("dense.heads is empty; give one for each output");
  return heads;
}

void name_heads(std::vector<DenseHead>& heads, const Graph& graph, const Names& roles,
                Settings& settings) {
  const Names outputs = network_outputs(graph);
  Names entries;
  for (std::size_t i = 0; i < heads.size() && !settings.has("dense.heads"); ++i) {
    const std::optional<MapKind> found = kind_of(heads[i], outputs[i], roles, heads.size() == 1);
    if (!found)
      throw InputError(
          "nothing shows what the model's output '{}' of {} channel(s) holds; add "
          "dense.heads=segmentation, dense.heads=depth or dense.heads=image, with a kind for each "
          "output",
          outputs[i], heads[i].channels);
    const std::string kind(name_of(*found));
    entries.push_back(
        std::ranges::count(entries, kind) > 0 ? fmt::format("{}{}={}", kind, i + 1, kind) : kind);
  }
  settings.fill("dense.heads", fmt::format("[{}]", fmt::join(entries, ",")));
  const std::vector<DenseHead> listed = listed_heads(settings);
  if (listed.size() != heads.size())
    throw InputError("dense.heads lists {} head(s), but the model has {} output(s)", listed.size(),
                     heads.size());
  for (std::size_t i = 0; i < heads.size(); ++i) {
    DenseHead& head = heads[i];
    head.name = listed[i].name;
    head.kind = listed[i].kind;
    if (has_classes(head.kind) || head.channels == 1 ||
        (head.kind == MapKind::image && head.channels == 3))
      continue;
    throw InputError("the model's output '{}' has {} channels, which does not fit dense.heads={}",
                     outputs[i], head.channels, settings.spelled("dense.heads"));
  }
}

}  // namespace bitflock
