#pragma once

#include "bitflock/data/slices.h"
#include "bitflock/tasks/detect/head.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// A candidate that is to find an object.
struct Assignment {
  std::int64_t candidate;
  const Object* object;
};

/// Each object goes to the anchors that are like it, and at least to the likest, in the cells that
/// can reach its centre. Where two want one candidate, the better fit gets it. Sorted by candidate.
std::vector<Assignment> assign(const Head& head, const Objects& objects);

/// Complete IoU of boxes given as centres and sizes, and their plain IoU without a gradient.
std::pair<at::Tensor, at::Tensor> complete_iou(const at::Tensor& boxes, const at::Tensor& truths);

/// YOLOv3's loss with an IoU term, summed over the scenes. `priors` lie on the rows' device.
at::Tensor detection_loss(const Head& head, const at::Tensor& rows, const at::Tensor& priors,
                          const std::vector<Scene>& scenes);

/// The distance from a teacher's rows, where the teacher sees something.
at::Tensor imitation_loss(const Head& head, const at::Tensor& rows, const at::Tensor& teacher,
                          const at::Tensor& priors);

/// The scores' logits and the boxes, weighed as in that.
Stake imitation_stake(const Head& head, const at::Tensor& rows, const at::Tensor& teacher,
                      const at::Tensor& priors);

}  // namespace bitflock
