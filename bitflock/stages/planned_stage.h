#pragma once

#include "bitflock/stages/stage.h"

namespace bitflock {

/// One stage of a run, with what all stages share: from checking the images to scoring the file.
class PlannedStage {
 public:
  /// Does none of the work. The job's command is the stage's name.
  PlannedStage(const Job& job, const std::optional<Handover>& earlier, Inputs& inputs,
               Progress& progress);
  PlannedStage(const PlannedStage&) = delete;
  PlannedStage& operator=(const PlannedStage&) = delete;

  [[nodiscard]] const Settings& settings() const { return context_.settings(); }
  /// Like the result in all but its weights and quantizers, to plan the next stage on.
  [[nodiscard]] Handover stand_in() const;
  /// A damaged image is better found before the work than after it.
  void check_images(Progress& progress) const;
  /// And so is wrong preprocessing.
  void check_preprocessing(Progress& progress) const;

  /// How much there is to do.
  struct Extent {
    std::int64_t steps = 0;
    std::int64_t step_images = 0;  // of all steps
    std::int64_t training_images = 0;
    std::int64_t scored_images = 0;
    std::int64_t image_bytes = 0;  // of one that is kept decoded
    std::int64_t repeats = 1;      // of all that
  };
  [[nodiscard]] Extent extent() const;

  [[nodiscard]] const Training* training() const { return stage_ ? stage_->training() : nullptr; }
  [[nodiscard]] StageChoice choice() const { return {std::string(row_.name), settings()}; }

  struct Product {
    Graph working;
    std::string bytes;
    Model shipped;  // as a reader of those gets it
  };
  /// The work alone, of a stage that makes a model. It does not look at the images to score.
  Product make(StageJournal& journal);
  /// The product must outlive them.
  [[nodiscard]] StageJournal::Companions companions_of(const Product& product) const;

  /// Makes, writes and scores.
  Handover run(StageJournal& journal);

 private:
  [[nodiscard]] Model shipped_input() const;
  void score(const Model& result, Outcome& outcome) const;
  void check_drop(const Outcome& outcome) const;

  const StageRow& row_;
  const StageContext context_;
  const Workspace& work_ = context_.work;
  bool quantizes_;                // or an earlier stage has
  std::unique_ptr<Stage> stage_;  // null if it only scores
};

}  // namespace bitflock
