// How far a detector is from its teacher.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "bitflock/device/gpu.h"
#include "bitflock/tasks/detect/loss.h"
#include "bitflock/tasks/detect/queries.h"

namespace bitflock {
namespace {

constexpr double kBoxErrorWeight = 25;  // a tenth of a box's size counts as half a logit

at::Tensor scores_of(const Head& head, const at::Tensor& rows) {
  return rows.narrow(2, 4, head.values() - 4);
}

// How much each of a teacher's candidates counts.
struct Interest {
  at::Tensor in_scores;
  at::Tensor in_box;
  at::Tensor boxes;
  at::Tensor sizes;  // that errors of the boxes are measured in

  Interest(const Head& head, const at::Tensor& teacher, const at::Tensor& priors)
      : in_scores(head.probabilities(scores_of(head, teacher))),
        in_box(head.has_objectness() ? in_scores.narrow(2, 0, 1) : in_scores.amax(2, true)),
        boxes(head.boxes(teacher, priors)),
        sizes(boxes.narrow(2, 2, 2).abs().repeat({1, 1, 2}) + 1) {
    constexpr double kBackground = 0.001;  // of a candidate in which the teacher sees nothing
    if (head.has_objectness())
      in_scores = at::cat({in_box, in_box * in_scores.narrow(2, 1, head.classes)}, 2);
    in_scores = in_scores + kBackground / static_cast<double>(in_scores.size(2));
  }
};

// The masks of the teacher's surest candidates, each within its box and by the root of its area.
at::Tensor mask_values(const Head& head, const Tensors& outputs, const Interest& interest) {
  constexpr std::int64_t kSurest = 24;
  constexpr double kMaskErrorWeight = 8;
  const at::Tensor& prototypes = outputs[1];
  const at::Tensor rows = head.rows(outputs);
  const at::Tensor ranks =
      std::get<1>(interest.in_box.cpu().sort(true, 1, true)).slice(1, 0, kSurest);
  const at::Tensor places = to_device(
      (ranks + at::arange(rows.size(0), at::kLong).view({-1, 1, 1}) * rows.size(1)).flatten(),
      rows.device());
  const auto surest = [&](const at::Tensor& all) {
    return all.flatten(0, 1).index_select(0, places).view({rows.size(0), ranks.size(1), -1});
  };
  const at::Tensor inside =
      box_shares(surest(interest.boxes), head.input, {prototypes.size(2), prototypes.size(3)});
  const at::Tensor weights = surest(interest.in_box);
  return surest(head.extras_in(rows)).bmm(prototypes.flatten(2)).sigmoid() *
         (kMaskErrorWeight * inside * weights / (weights.sum(1, true) + 1)).sqrt();
}

// Scaled so that their squared errors count as those of the boxes do.
at::Tensor shape_values(const Head& head, const Tensors& outputs, const Tensors& teachers,
                        const Interest& interest) {
  if (head.extras.kind == Extras::Kind::mask) return mask_values(head, outputs, interest);
  const at::Tensor extras = head.extras_in(head.rows(outputs));
  const at::Tensor weights =
      kBoxErrorWeight * interest.in_box / (interest.in_scores.sum({1, 2}, true) + 1);
  if (head.extras.kind == Extras::Kind::angle) return extras * weights.sqrt();
  // Four keypoints count as a box's four numbers.
  const Ints each = {head.extras.keypoints(), head.extras.for_each_keypoint};
  at::Tensor shares = weights.unsqueeze(3) * (4.0 / static_cast<double>(each[0]));
  if (each[1] == 3)
    shares = shares * head.extras_in(head.rows(teachers)).unflatten(2, each).narrow(3, 2, 1);
  const at::Tensor side = interest.sizes.narrow(2, 0, 2).prod(2, true).sqrt().unsqueeze(3);
  return extras.unflatten(2, each).narrow(3, 0, 2) * (shares.sqrt() / side);
}

}  // namespace

at::Tensor imitation_loss(const Head& head, const Tensors& outputs, const Tensors& teachers,
                          const at::Tensor& priors) {
  const at::Tensor rows = head.rows(matched_outputs(head, outputs, teachers));
  const at::Tensor teacher = head.rows(teachers);
  const Interest interest(head, teacher, priors);
  // Bounded, since an exponential size can be far off.
  const at::Tensor box_errors =
      ((head.boxes(rows, priors) - interest.boxes) / interest.sizes).square().log1p();
  const at::Tensor score_errors =
      (head.logits(scores_of(head, rows)) - head.logits(scores_of(head, teacher))).square();
  const at::Tensor errors = (score_errors * interest.in_scores).sum({1, 2}) +
                            kBoxErrorWeight * (box_errors * interest.in_box).sum({1, 2});
  at::Tensor loss = (errors / (interest.in_scores.sum({1, 2}) + 1)).sum();
  if (head.extras.kind == Extras::Kind::none) return loss;
  return loss + (shape_values(head, outputs, teachers, interest) -
                 shape_values(head, teachers, teachers, interest))
                    .square()
                    .log1p()
                    .sum();
}

Stake imitation_stake(const Head& head, const Tensors& outputs, const Tensors& teachers,
                      const at::Tensor& priors) {
  const at::Tensor rows = head.rows(matched_outputs(head, outputs, teachers));
  const at::Tensor teacher = head.rows(teachers);
  const bool has_queries = head.layout == Head::Layout::queries;
  // Of a logit. That costs most YOLOs under half a point of AP; queries are far less steady.
  const double allowed = has_queries ? 0.6 : 0.3;
  const Interest interest(head, teacher, priors);
  const at::Tensor total = interest.in_scores.sum({1, 2}, true) + 1;
  // A sure score's logit is far off after the smallest change, which alters no ranking.
  const at::Tensor doubt = 1 - head.probabilities(scores_of(head, teacher)).pow(16);
  const auto in_logits = [&](const at::Tensor& own) {
    return at::cat({head.boxes(own, priors) / interest.sizes * std::sqrt(kBoxErrorWeight),
                    head.logits(scores_of(head, own))},
                   2);
  };
  at::Tensor values = in_logits(rows);
  // A query between two objects leaps at the smallest change, and loses no more than one of them.
  if (has_queries) values = (values - in_logits(teacher)).tanh();
  const at::Tensor weights =
      at::cat({interest.in_box.expand({-1, -1, 4}), interest.in_scores * doubt}, 2);
  values = values * (weights / total).sqrt();
  if (head.extras.kind != Extras::Kind::none)
    values =
        at::cat({values.flatten(1), shape_values(head, outputs, teachers, interest).flatten(1)}, 1);
  return {values, allowed * allowed * static_cast<double>(rows.size(0))};
}

}  // namespace bitflock
