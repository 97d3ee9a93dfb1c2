#include "bitflock/zoo/zoo.h"

#include <fmt/ranges.h>

#include <ranges>

namespace bitflock {

const Architecture& Architecture::named(std::string_view name) {
  static const std::map<std::string_view, Architecture> architectures = {
      {"bmshj2018-factorized", {nullptr, "codec"}},
      {"bmshj2018-hyperprior", {nullptr, "codec"}},
      {"deeplabv3lite", {build_deeplabv3lite, "dense", false, true}},
      {"mbt2018", {nullptr, "codec"}},
      {"mbt2018-mean", {nullptr, "codec"}},
      {"mobilenetv2", {build_imagenet_classifier, "classify", true}},
      {"resnet18", {build_imagenet_classifier, "classify", true}},
      {"resnet20", {build_resnet20, "classify"}},
      {"resnet50", {build_imagenet_classifier, "classify", true}},
      {"yolov3", {build_yolov3, "detect"}},
      {"yolov3-tiny", {build_yolov3_tiny, "detect"}},
  };
  const auto found = architectures.find(name);
  if (found != architectures.end()) return found->second;
  throw InputError("there is no zoo:{}; the built-in models are zoo:{}", name,
                   fmt::join(std::views::keys(architectures), ", zoo:"));
}

}  // namespace bitflock
