#pragma once

#include "bitflock/base/json.h"
#include "bitflock/data/dataset.h"
#include "bitflock/tasks/prediction_folder.h"
#include "bitflock/tasks/source_model.h"
#include "bitflock/train/task.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

class OutsideRuntime;

/// The defaults of a kind of training. Those of the task and of all training come after them.
struct TrainingPreset {
  struct Rates {
    const char* lr;
    const char* weight_decay;
  };

  std::int64_t stream;  // of its random numbers, and so a part of every result
  Rates adamw;
  Rates sgd;
  /// If set, it takes the steps of so many epochs, within these bounds.
  std::int64_t epochs = 0;
  std::int64_t least_steps = 150;
  std::int64_t most_steps = 0;
  bool may_skip = false;  // train.steps=0 is taken
  bool distills = false;
  bool averages = false;         // as the task does
  bool from_scratch = false;     // batch normalization has seen no image yet
  bool in_integers = false;      // its teacher stays in float32, and it keeps no average
  bool bfloat16_on_cpu = false;  // on a GPU, all float training is
};

struct TaskDefaults {
  const char* normalization = "imagenet";  // that a built-in model learns
  std::int64_t batch = 0;                  // else by the size of the images
  const char* epochs = "10";
  const char* augment = "[crop,flip]";
  const char* fine_tuning_rate = "0.0002";  // with AdamW
  const char* layerwise = "0";
  const char* layerwise_for_codebooks = "1";
  const char* layerwise_for_pruning = "1";
  const char* average = "0";
  const char* clip = nullptr;
  /// A new head starts from nothing, and must learn faster than the layers that it sits on.
  double new_head_rate = 10;
  bool restores_batch_norm = false;
  bool bfloat16_on_cpu = false;  // in float training
  bool is_watched = false;  // it is scored as it learns from labels, since its loss says little
  std::optional<TrainingPreset> preset;  // in place of that of float training
  // For messages.
  const char* labels = "one folder for each class";
  const char* against_mosaic = nullptr;
};

/// A model and its data, while they are fitted to each other.
struct Matching {
  Job& job;
  SourceModel& source;
  const Listing& listing;
  const Settings& given;  // from before the model filled any
  Fleet& fleet;
  Progress& progress;
};

struct ScoreRequest {
  const Model& model;
  std::optional<Model> original;  // in float, to compare with
  const Task& task;
  PlainSlices slices;
  Fleet& fleet;
  Progress& progress;
  bool is_timed = false;                    // figures that differ between equal runs may be added
  const OutsideRuntime* outside = nullptr;  // that runs the model's file in our place
};

struct PredictRequest {
  const SourceModel& source;
  Settings& settings;
  const Names& files;
  PredictionFolder& out;
  Fleet& fleet;
  Progress& progress;

  [[nodiscard]] Samples images() const {
    return {image_files(FileList(files), ReadingOptions::of(settings)), {}};
  }
  /// `look` gives a list with an entry for each image of a slice, and one worker has each to
  /// `take`.
  void sweep(const std::function<Json(const Slice&)>& look,
             const std::function<void(const std::string& file, const Json&)>& take) const;
  /// Writes predictions.json, and returns the line that says so.
  [[nodiscard]] std::string write_list(Json predictions, const Json& more = Json::object()) const;
};

struct Picture {
  Image image;
  std::string caption;
  bool is_lossless = false;
};

/// What a report shows of a model at work.
struct Illustrations {
  std::vector<Picture> pictures;
  Json curves;  // of quality over bits
};

struct IllustrateRequest {
  static constexpr std::int64_t kSide = 232;  // four fit the page

  const SourceModel& source;
  const Settings& settings;
  const Model& model;
  const PlainSlices& slices;  // of one sample each
  ThreadPool& threads;

  using Draw =
      std::function<std::vector<Picture>(std::int64_t, const Slice&, const Tensors& outputs)>;
  [[nodiscard]] Illustrations draw_each(const Draw& draw) const;
  [[nodiscard]] std::string class_name(std::int64_t label) const;
  static Image thumbnail(const Image& image, std::int64_t side = kSide);
};

/// How a model trains in another graph than that of its file.
struct TrainingForm {
  Graph graph;
  std::vector<Trainable> trainable;
  std::function<Graph(const Graph& trained)> result;
  bool is_trained;  // already
};

/// A task as it applies to one model. It knows how that model's outputs are read.
class TaskHandler {
 public:
  virtual ~TaskHandler() = default;

  [[nodiscard]] virtual TaskDefaults defaults() const { return {}; }
  /// The data with the labels that it reads. It may change the model to fit them.
  virtual Dataset match_data(const Matching& matching);
  /// Once the training images are chosen.
  virtual void fit_to(const Samples& /*training*/, const Matching& /*matching*/) {}

  /// Its losses and metrics.
  [[nodiscard]] virtual std::unique_ptr<Task> task(const SourceModel& source,
                                                   const Settings& settings) const = 0;
  /// The samples as the model is shown them: large images may be cut into tiles.
  [[nodiscard]] virtual Samples views_of(const Samples& samples,
                                         const Settings& /*settings*/) const {
    return samples;
  }
  [[nodiscard]] virtual std::optional<TrainingForm> training_form(
      const Graph& /*graph*/, const Settings& /*settings*/) const {
    return std::nullopt;
  }
  /// The most that guessing scores on so many images.
  [[nodiscard]] virtual double chance(std::int64_t /*images*/) const { return 0; }
  /// Whether labels can tell red first from blue first.
  [[nodiscard]] virtual bool shows_channel_order() const { return true; }
  /// For a user who is asked for the normalization.
  [[nodiscard]] virtual std::string normalization_hint(const Settings& /*settings*/) const {
    return "";
  }

  [[nodiscard]] virtual Metrics score(const ScoreRequest& request) const;
  /// Writes its files, and returns the text for standard output.
  [[nodiscard]] virtual std::string predict(const PredictRequest& request) const = 0;
  [[nodiscard]] virtual Illustrations illustrate(const IllustrateRequest& /*request*/) const {
    return {};
  }
};

}  // namespace bitflock
