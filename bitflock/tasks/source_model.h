#pragma once

#include "bitflock/data/normalization.h"
#include "bitflock/exec/operators.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/train/model.h"

namespace bitflock {

class TaskHandler;

/// Why a model gets the normalization that it gets.
struct Basis {
  enum class Kind : std::uint8_t { none, settings, own_file, exporter, graph, labels };
  Kind kind = Kind::none;
  std::string why;  // such as "by the settings"

  [[nodiscard]] bool exists() const { return kind != Kind::none; }
};

/// The model that a command starts from, with all that it takes to show it images.
struct SourceModel {
  Model model;
  std::shared_ptr<TaskHandler> handler;
  Preprocessing how{};                      // of images
  Tensors example;                          // one sample, as a slice holds it
  std::optional<std::int64_t> class_count;  // if it gives one score for each class
  Names classes;                            // empty if their names are unknown
  Names new_weights;                        // those of a new head
  Basis basis;                    // without one, the normalization in `how` is only a stand-in
  std::string caption;            // for the user, in place of the preprocessing
  bool has_stated_order = false;  // of the channels
  /// Whether its outputs are taken to be in the order of the data's names, on no evidence.
  bool guesses_class_order = false;

  /// Takes the graph, and returns the network's outputs for the example.
  Tensors load(Graph graph, const Runtime& runtime, Fleet& fleet);
  void adopt(const Normalization& normalization, Basis reason, Settings& settings);
  /// The preprocessing and its basis, in a line.
  [[nodiscard]] std::string input_text(const Settings& settings) const;
  /// Of one sample.
  [[nodiscard]] std::int64_t pixels() const;
  /// Another graph, such as a teacher, that must take and give the same as this one.
  [[nodiscard]] Model counterpart(Graph graph, const std::string& name, Fleet& fleet) const;
};

/// How graphs run with these settings. It fills those that derive from worker 0's machine.
Runtime runtime_for(Settings& settings, Fleet& fleet);

/// Of fresh weights.
Key initial_key(const Settings& settings);

}  // namespace bitflock
