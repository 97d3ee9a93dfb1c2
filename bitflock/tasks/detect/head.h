#pragma once

// How a detector's outputs stand for boxes.

#include "bitflock/data/image.h"
#include "bitflock/exec/autograd.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// In input pixels.
struct Anchor {
  double width;
  double height;
};

/// One grid of candidates: a row for each anchor and cell, in the order anchor, y, x.
struct Level {
  Size grid;
  std::size_t output = 0;       // of the network
  std::vector<Anchor> anchors;  // a head without any has one, of a cell's size
  double grid_scale = 1;        // how many cells wide the reach of a centre is

  [[nodiscard]] std::int64_t cells() const { return grid.height * grid.width; }
};

/// What a candidate has after its classes.
struct Extras {
  enum class Kind : std::uint8_t {
    none,
    mask,       // the weights of the prototypes, which are the network's second output
    keypoints,  // x and y in input pixels, and perhaps the chance that it is there
    angle       // of its box
  };

  Kind kind = Kind::none;
  std::int64_t count = 0;  // of values, also where the task leaves them unread
  std::int64_t for_each_keypoint = 3;
  std::vector<double> sigmas;  // of the keypoints

  [[nodiscard]] std::int64_t keypoints() const { return count / for_each_keypoint; }
};

/// Every layout comes down to a row for each candidate: its box, its objectness if the family has
/// one, and a score for each class.
struct Head {
  /// YOLOv7 is as v5, and YOLOv10, 11 and 26 as v8.
  enum class Family : std::uint8_t { yolov3, yolov5, yolov6, yolov8, yolox, detr };
  enum class Layout : std::uint8_t {
    rows,            // [N, candidates, values]
    columns,         // [N, values, candidates]
    channels_first,  // for each level, [N, anchors * values, y, x]
    channels_last,   // [N, y, x, anchors * values]
    cells,           // [N, anchors, y, x, values]
    queries          // [N, queries, 4] and [N, queries, classes]
  };
  /// Where a head of queries has them, and what its scores are.
  struct QueryOutputs {
    enum class Scores : std::uint8_t { probabilities, sigmoid_logits, softmax_logits };

    std::size_t boxes = 0;
    std::size_t scores = 0;
    Scores kind = Scores::probabilities;  // a softmax has one more class, for no object
  };

  Family family;
  Layout layout;
  Size input;
  std::int64_t classes = 0;
  bool decoded = true;        // the boxes do not depend on their cells and anchors
  std::vector<Level> levels;  // finest first; none if the grids behind decoded rows are unknown
  bool in_fractions = false;  // decoded boxes are in shares of the input's sides, not in pixels
  bool as_corners = false;    // they are two corners, not a centre and a size
  Extras extras;
  std::size_t output_count = 1;    // of the network
  bool one_to_one = false;         // it gives each object one box, and needs no NMS
  bool has_distributions = false;  // its boxes' sides are the means of distributions
  QueryOutputs queries;

  [[nodiscard]] bool has_anchors() const {
    return family == Family::yolov3 || family == Family::yolov5;
  }
  [[nodiscard]] bool has_objectness() const { return has_anchors() || family == Family::yolox; }
  [[nodiscard]] bool has_output_for_each_level() const {
    return layout != Layout::rows && layout != Layout::columns && layout != Layout::queries;
  }
  [[nodiscard]] std::int64_t first_class() const { return has_objectness() ? 5 : 4; }
  [[nodiscard]] std::int64_t values() const { return first_class() + classes; }

  /// [N, candidates, values], from the network's outputs. Decoded boxes become centres and sizes in
  /// pixels.
  [[nodiscard]] at::Tensor rows(const Tensors& outputs) const;
  [[nodiscard]] at::Tensor extras_in(const at::Tensor& rows) const {
    return rows.narrow(-1, values(), extras.count);
  }
  /// What decoding needs to know of each candidate, a row each. Undefined for decoded rows.
  [[nodiscard]] at::Tensor priors() const;
  /// The centres and sizes in input pixels of some rows, given their `priors`.
  [[nodiscard]] at::Tensor boxes(const at::Tensor& rows, const at::Tensor& priors) const;
  /// From some of the rows' scores.
  [[nodiscard]] at::Tensor logits(const at::Tensor& scores) const;
  [[nodiscard]] at::Tensor probabilities(const at::Tensor& scores) const;
};

}  // namespace bitflock
