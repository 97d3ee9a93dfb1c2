#pragma once

#include "bitflock/tasks/detect/suppression.h"
#include "bitflock/tasks/handler.h"

namespace bitflock {

/// Boxes and their classes. `classes` may be empty.
std::unique_ptr<Task> detect_task(Head head, Names classes, Thresholds thresholds);

/// Matches the model's classes with the data's. To be taught other ones, it gets a new `head`.
Dataset match_boxes(Head& head, const Matching& matching);
/// Fills the settings of a pose model, and gives its head their sigmas. The data may be null.
void fill_pose_settings(Head& head, const BoxClasses* data, Settings& settings);
/// Chooses the tiles and the anchors that suit the labels, if they are to be learnt.
void fit_to_boxes(Head& head, const Samples& training, const Matching& matching);

/// Fills `detect.class_ids`, and refuses a list of the wrong length.
void fill_class_ids(const Head& head, const Names& classes, Settings& settings);
/// Outputs of a fixed size say so, which they may not do yet, or no longer rightly.
void declare_outputs(Graph& graph, const Tensors& outputs);

/// Writes what `detect.write` asks for.
std::string predict_boxes(const Head& head, const PredictRequest& request);
Illustrations illustrate_boxes(const Head& head, const IllustrateRequest& request);

// The convolutions that end a detector.

/// The graph with those layers giving zeros, so that each candidate's box is its anchor.
Graph silenced(Graph graph);

/// Gives them other classes: for each, the old class whose filters it inherits, or -1.
/// Boxes and objectness keep theirs unless the layers are `untrained`. Returns the new weights'
/// names.
Names replace_classes(Graph& graph, const Head& head, const Ints& inherited, bool untrained,
                      Key key);

/// Gives them so many new keypoints. Returns the new weights' names.
Names replace_keypoints(Graph& graph, const Head& head, std::int64_t count, Key key);

/// Those that the graph has of: the classes' logits, and the distributions of the boxes' sides.
Names undecoded_tensors(const Graph& graph);

}  // namespace bitflock
