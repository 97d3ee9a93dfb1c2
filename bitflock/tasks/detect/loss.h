#pragma once

#include "bitflock/data/slices.h"
#include "bitflock/tasks/detect/head.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// A candidate that is to find an object.
struct Assignment {
  std::int64_t image;
  std::int64_t candidate;
  const Object* object;
  double weight = 1;  // the score that it is to give
};

/// Complete IoU of boxes given as centres and sizes, and their plain IoU without a gradient.
std::pair<at::Tensor, at::Tensor> complete_iou(const at::Tensor& boxes, const at::Tensor& truths);
/// 0 for the candidates whose cell lies in a crowd, else 1. Undefined if there is no crowd.
at::Tensor outside_crowds(const Head& head, const std::vector<Scene>& scenes,
                          std::int64_t candidates);

// Losses are summed over the scenes. Assignments are sorted by image and candidate.

/// Each object goes to the anchors that are like it, and at least to the likest, in the cells that
/// can reach its centre. Where two want one candidate, the better fit gets it.
std::vector<Assignment> assign_by_anchors(const Head& head, const Objects& objects,
                                          std::int64_t image);
/// Those of the boxes and of the scores. `priors` lie on the rows' device.
Tensors anchor_loss(const Head& head, const at::Tensor& rows, const at::Tensor& priors,
                    const std::vector<Scene>& scenes, const std::vector<Assignment>& assignments);

/// Each object goes to the ten candidates within it whose score and box fit it best, or for a
/// one-to-one head to the best of all. `rows` are the image's, on the CPU.
std::vector<Assignment> assign_by_alignment(const Head& head, const at::Tensor& rows,
                                            const Objects& objects, std::int64_t image);
/// Those of the boxes, the scores and any distributions. `undecoded` is as `undecoded_tensors`
/// says.
Tensors aligned_loss(const Head& head, const at::Tensor& rows,
                     std::span<const at::Tensor> undecoded, const std::vector<Scene>& scenes,
                     const std::vector<Assignment>& assignments);

/// That of the masks, keypoints or angles.
at::Tensor shape_loss(const Head& head, const Tensors& outputs,
                      const std::vector<Assignment>& assignments);
/// For boxes [..., 4] in input pixels: [..., cells of the grid], even within each box and of sum 1.
at::Tensor box_shares(const at::Tensor& boxes, Size input, Size grid);
/// The assigned ones of [images, candidates, values].
at::Tensor assigned_rows(const at::Tensor& rows, const std::vector<Assignment>& assignments);
/// Rows of so many numbers, as floats beside another tensor.
at::Tensor table_beside(const at::Tensor& other, const std::vector<double>& numbers,
                        std::int64_t width);

/// The distance from a teacher's outputs, where the teacher sees something.
at::Tensor imitation_loss(const Head& head, const Tensors& outputs, const Tensors& teachers,
                          const at::Tensor& priors);
/// The scores' logits, the boxes and their shapes, weighed as in that.
Stake imitation_stake(const Head& head, const Tensors& outputs, const Tensors& teachers,
                      const at::Tensor& priors);

}  // namespace bitflock
