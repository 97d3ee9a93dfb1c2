#include "bitflock/zoo/zoo.h"

#include <fmt/ranges.h>

#include <ranges>

namespace bitflock {

namespace {

struct Architecture {
  Graph (*build)(const ZooRequest&);
  bool detects = false;
};

const Architecture& architecture_named(std::string_view name) {
  static const std::map<std::string_view, Architecture> architectures = {
      {"resnet20", {build_resnet20}},
      {"yolov3", {build_yolov3, true}},
      {"yolov3-tiny", {build_yolov3_tiny, true}},
  };
  const auto found = architectures.find(name);
  if (found != architectures.end()) return found->second;
  throw InputError("there is no zoo:{}; the built-in models are zoo:{}", name,
                   fmt::join(std::views::keys(architectures), ", zoo:"));
}

}  // namespace

bool zoo_model_detects(std::string_view name) { return architecture_named(name).detects; }

Graph build_zoo_model(std::string_view name, const ZooRequest& request) {
  return architecture_named(name).build(request);
}

}  // namespace bitflock
