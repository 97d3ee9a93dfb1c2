#include "bitflock/zoo/pretrained.h"

#include "bitflock/base/text.h"
#include "bitflock/zoo/hub.h"
#include "bitflock/zoo/stated_network.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

struct Signature {
  const char* architecture;
  std::string_view last_filters;  // the last convolution
  std::int64_t convolutions;
  bool timm_names = false;
};

constexpr std::array<Signature, 4> kSignatures = {{{"resnet50", "layer4.2.conv3.weight", 53},
                                                   {"resnet18", "layer4.1.conv2.weight", 20},
                                                   {"mobilenetv2", "features.18.0.weight", 52},
                                                   {"mobilenetv2", "conv_head.weight", 52, true}}};

// From timm's names of MobileNetV2's layers to torchvision's.
std::map<std::string, std::string> mobilenet_layers() {
  using Pairs = std::vector<std::pair<const char*, const char*>>;
  const Pairs first = {{"conv_dw", "0.0"}, {"bn1", "0.1"}, {"conv_pw", "1"}, {"bn2", "2"}};
  const Pairs later = {{"conv_pw", "0.0"}, {"bn1", "0.1"},    {"conv_dw", "1.0"},
                       {"bn2", "1.1"},     {"conv_pwl", "2"}, {"bn3", "3"}};
  std::map<std::string, std::string> layers = {{"conv_stem", "features.0.0"},
                                               {"bn1", "features.0.1"},
                                               {"conv_head", "features.18.0"},
                                               {"bn2", "features.18.1"},
                                               {"classifier", "classifier.1"}};
  int feature = 1;
  for (std::size_t stage = 0; stage < kMobileNetStages.size(); ++stage) {
    for (int block = 0; block < kMobileNetStages[stage].blocks; ++block, ++feature) {
      for (const auto& [timm, torchvision] : stage == 0 ? first : later) {
        layers[fmt::format("blocks.{}.{}.{}", stage, block, timm)] =
            fmt::format("features.{}.conv.{}", feature, torchvision);
      }
    }
  }
  return layers;
}

NamedTensors below(const NamedTensors& tensors, const std::string& prefix, bool timm_names) {
  const auto layers = timm_names ? mobilenet_layers() : std::map<std::string, std::string>{};
  NamedTensors own;
  for (const auto& [key, tensor] : tensors) {
    if (!key.starts_with(prefix)) continue;
    std::string name = key.substr(prefix.size());
    const auto layer = layers.find(name.substr(0, name.rfind('.')));
    if (layer != layers.end()) name.replace(0, layer->first.size(), layer->second);
    own[name] = tensor;
  }
  return own;
}

struct Match {
  const Signature& signature;
  std::string prefix;  // checkpoints put such words as "state_dict.module." in front
  NamedTensors tensors;
};

std::optional<Match> match_among(const NamedTensors& all) {
  for (const Signature& signature : kSignatures) {
    for (const auto& [key, tensor] : all) {
      if (!key.ends_with(signature.last_filters)) continue;
      const std::string prefix = key.substr(0, key.size() - signature.last_filters.size());
      const NamedTensors own = below(all, prefix, signature.timm_names);
      const auto is_filters = [](const auto& entry) { return entry.second.dim() == 4; };
      if (std::ranges::count_if(own, is_filters) == signature.convolutions)
        return Match{signature, prefix, own};
    }
  }
  return std::nullopt;
}

// The plain networks have only filters without a bias, and batch normalization. A tensor that would
// be passed over belongs to something else, such as attention or a PReLU.
void require_plain_tensors(const NamedTensors& tensors, const std::string& source) {
  for (const auto& [name, tensor] : tensors) {
    const std::string layer = name.substr(0, name.rfind('.') + 1);
    const std::string part = name.substr(layer.size());
    const bool only_counts = part == "num_batches_tracked" || part.starts_with("total_");
    const bool is_norm = tensors.contains(layer + "running_var") && tensor.dim() == 1;
    if (is_encoder_layer(name) && !only_counts && !is_norm && tensor.dim() != 4)
      refuse_network(source, fmt::format("'{}' belongs to no layer of theirs", as_utf8(name)));
  }
}

}  // namespace

NamedTensors parse_weights(std::string_view bytes, const std::string& source) {
  NamedTensors tensors;
  Notes notes;
  try {
    tensors = parse_tensor_file(bytes, &notes);
  } catch (const InputError& error) {
    throw InputError("cannot read weights '{}': {}", source, error.what());
  }
  if (const std::optional<Match> match = match_among(tensors)) {
    const bool is_mobilenet = std::string_view(match->signature.architecture) == "mobilenetv2";
    require_plain_by_notes(notes, source);
    require_plain_layers(notes, match->prefix, is_mobilenet, source);
    require_plain_tensors(match->tensors, source);
  }
  return tensors;
}

Pretrained Pretrained::among(const NamedTensors& all, const std::string& source) {
  if (const std::optional<Match> match = match_among(all))
    return {source, match->signature.architecture, match->tensors};
  throw InputError(
      "weights '{}' are not those of a ResNet-18, ResNet-50 or MobileNetV2 from torchvision or "
      "timm, nor of a codec from CompressAI; export any other model to ONNX",
      source);
}

std::int64_t Pretrained::classes() const {
  const auto found = tensors.find(architecture == "mobilenetv2" ? "classifier.1.bias" : "fc.bias");
  return found == tensors.end() ? 0 : found->second.numel();
}

Names Pretrained::missing_from(const Graph& graph) const {
  Names missing;
  for (const auto& [name, value] : graph.initializers) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.size(0) != value.size(0)) missing.push_back(name);
  }
  return missing;
}

bool names_weights(const std::string& path) {
  const std::string extension = lower_case(fs::path(path).extension().string());
  return path.starts_with(kHubPrefix) ||
         std::ranges::count(Names{".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar"},
                            extension) > 0;
}

}  // namespace bitflock
