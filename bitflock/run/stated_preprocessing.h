#pragma once

#include "bitflock/base/settings.h"
#include "bitflock/data/preprocess.h"
#include "bitflock/train/model.h"
#include "bitflock/zoo/exporter_config.h"

// What the user, a model's files and its graph say of the images that it takes.

namespace bitflock {

/// Why a model gets the normalization that it gets.
struct Basis {
  enum class Kind : std::uint8_t { none, settings, own_file, exporter, graph, labels };
  Kind kind = Kind::none;
  std::string why;  // such as "by the settings"

  [[nodiscard]] bool exists() const { return kind != Kind::none; }
};

/// Fills what the settings leave open: from bitflock's metadata, and then from the exporter's.
Basis fill_from_files(Settings& settings, const Graph& graph, const ExporterConfig& config);

/// Carries out `data.normalize`, once the channels are known. `given` are the user's own settings.
void expand_normalize(Settings& settings, const Settings& given);

/// Fills the normalization if the model takes bytes, or begins by normalizing its input itself.
Basis fill_from_graph(Settings& settings, const Model& model, const Preprocessing& how,
                      Lanes& lanes);

}  // namespace bitflock
