#include "bitflock/zoo/zoo.h"

#include <fmt/ranges.h>

#include <ranges>

namespace bitflock {

Graph build_zoo_model(std::string_view name, const ZooRequest& request) {
  static const std::map<std::string_view, Graph (*)(const ZooRequest&)> architectures = {
      {"resnet20", build_resnet20},
  };
  const auto found = architectures.find(name);
  if (found != architectures.end()) return found->second(request);
  throw InputError("there is no zoo:{}; the built-in models are zoo:{}", name,
                   fmt::join(std::views::keys(architectures), ", zoo:"));
}

}  // namespace bitflock
