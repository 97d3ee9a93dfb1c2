#include "bitflock/codec/layout.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace bitflock {

CodecCuts CodecCuts::of(const Graph& graph) {
  try {
    const auto cuts =
        nlohmann::json::parse(graph.metadata.contains(kCutsKey) ? graph.metadata.at(kCutsKey) : "");
    return {cuts.at("image"), cuts.at("latents"), cuts.value("hyperlatents", ""),
            cuts.at("rounded"), cuts.at("reconstruction")};
  } catch (const nlohmann::json::exception&) {
    throw InputError("the model's metadata {} is missing or damaged", kCutsKey);
  }
}

std::string CodecCuts::text() const {
  nlohmann::json cuts = {{"image", image},
                         {"latents", latents},
                         {"rounded", rounded},
                         {"reconstruction", reconstruction}};
  if (!hyperlatents.empty()) cuts["hyperlatents"] = hyperlatents;
  return cuts.dump();
}

CodecKind codec_kind(const Graph& graph) {
  if (!is_codec(graph))
    throw InputError(
        "the model is no image codec; make one with 'bitflock train zoo:mbt2018-mean'");
  const auto* const found = std::ranges::find(kCodecNames, graph.metadata.at(kCodecKey));
  if (found == kCodecNames.end())
    throw InputError("the model is a codec of the unknown kind '{}'; upgrade bitflock to open it",
                     graph.metadata.at(kCodecKey));
  return static_cast<CodecKind>(found - kCodecNames.begin());
}

std::int64_t side_multiple(CodecKind kind) {
  return kLatentStride * (kind == CodecKind::factorized ? 1 : kHyperStride);
}

const at::Tensor& codec_weights(const Graph& graph, const std::string& name, std::int64_t rank) {
  const auto found = graph.initializers.find(name);
  if (found == graph.initializers.end() || found->second.dim() != rank ||
      found->second.scalar_type() != at::kFloat || found->second.numel() == 0)
    throw InputError("the codec lacks its weights '{}'; a tool may have rewritten the file", name);
  if (!found->second.isfinite().all().item<bool>())
    throw InputError("the codec's weights '{}' are infinite or NaN", name);
  return found->second;
}

}  // namespace bitflock
