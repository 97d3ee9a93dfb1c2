#include "bitflock/tasks/detect/queries.h"

#include <ATen/TensorOperators.h>

#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

using QueryScores = Head::QueryOutputs::Scores;

constexpr std::int64_t kMostQueries = 1000;  // a grid of anchors has more

bool all_are_shares(const at::Tensor& values) {
  constexpr double kRounding = 0.05;
  return values.min().item<double>() >= -kRounding && values.max().item<double>() <= 1 + kRounding;
}

// `scores` is [queries, values] for a blank image, where most queries find nothing.
std::optional<QueryScores> kind_of_scores(const at::Tensor& scores, std::int64_t classes,
                                          const Settings& settings) {
  if (all_are_shares(scores)) return QueryScores::probabilities;
  const std::int64_t values = scores.size(1);
  if (settings.has("detect.head"))
    return settings.is("detect.head", "detr") ? QueryScores::softmax_logits
                                              : QueryScores::sigmoid_logits;
  if (classes == values - 1 && classes > 0) return QueryScores::softmax_logits;
  if (classes == values) return QueryScores::sigmoid_logits;
  const auto [best, places] = scores.max(1);
  const bool is_last_best = values > 1 && places.median().item<std::int64_t>() == values - 1;
  if (is_last_best != (best.median().item<double>() > 0)) return std::nullopt;
  return is_last_best ? QueryScores::softmax_logits : QueryScores::sigmoid_logits;
}

// For each of the teacher's rows, surest first, the nearest row that is still free.
Ints nearest_rows(const at::Tensor& rows, const at::Tensor& teacher, double side) {
  const auto [sureness, labels] = teacher.slice(1, 4).max(1);
  const at::Tensor apart =
      (teacher.slice(1, 0, 4).unsqueeze(1) - rows.slice(1, 0, 4)).abs().sum(2) / side;
  const at::Tensor scores = rows.slice(1, 4).index_select(1, labels).t();
  constexpr double kBoxCost = 5;  // as DETR's own matching has it
  const at::Tensor costs = (kBoxCost * apart + (scores - sureness.unsqueeze(1)).abs()).contiguous();
  const auto cost = costs.accessor<float, 2>();
  Ints free = counting(rows.size(0));
  Ints chosen = free;
  for (const std::int64_t wanted : to_ints(std::get<1>(sureness.sort(true, 0, true)))) {
    const auto best =
        std::ranges::min_element(free, {}, [&](std::int64_t row) { return cost[wanted][row]; });
    chosen[wanted] = *best;
    free.erase(best);
  }
  return chosen;
}

}  // namespace

bool names_queries(const Settings& settings) {
  return settings.is("detect.head", "detr") || settings.is("detect.head", "rtdetr");
}

std::optional<Head> head_of_queries(const Evidence& evidence, Settings& settings) {
  if (evidence.outputs.size() < 2) return std::nullopt;
  const Tensors pair = {evidence.outputs[0].cpu(), evidence.outputs[1].cpu()};
  const bool has_attention = evidence.graph.uses("MatMul") && evidence.graph.uses("Softmax");
  if (std::ranges::any_of(pair,
                          [](const at::Tensor& own) {
                            return own.dim() != 3 || own.numel() == 0 || !own.is_floating_point();
                          }) ||
      pair[0].size(1) != pair[1].size(1) ||
      (!names_queries(settings) && (!has_attention || pair[0].size(1) > kMostQueries)))
    return std::nullopt;
  // Of the probabilities of four classes, most are far smaller than a box's numbers.
  const auto likeness = [&](std::size_t output) {
    const at::Tensor& own = pair[output];
    return own.size(2) == 4 && all_are_shares(own) ? own.mean().item<double>() : -1;
  };
  const std::size_t boxes = likeness(0) > likeness(1) ? 0 : 1;
  const at::Tensor scores = pair[1 - boxes][0];
  const std::optional<QueryScores> kind = kind_of_scores(scores, evidence.classes, settings);
  if (likeness(boxes) < 0 || !kind) return std::nullopt;
  const bool has_background = *kind == QueryScores::softmax_logits;
  if (has_background && scores.size(1) < 2) return std::nullopt;
  settings.fill("detect.head", has_background ? "detr" : "rtdetr");
  return Head{.family = Head::Family::detr,
              .layout = Head::Layout::queries,
              .input = evidence.input,
              .classes = scores.size(1) - (has_background ? 1 : 0),
              .in_fractions = true,
              .output_count = evidence.outputs.size(),
              .one_to_one = true,
              .queries = {boxes, 1 - boxes, *kind}};
}

Tensors matched_outputs(const Head& head, Tensors outputs, const Tensors& teachers) {
  if (head.layout != Head::Layout::queries) return outputs;
  const at::Tensor own = head.rows(outputs).detach().cpu();
  const at::Tensor wanted = head.rows(teachers).detach().cpu();
  Ints places;
  for (std::int64_t image = 0; image < own.size(0); ++image) {
    for (const std::int64_t row :
         nearest_rows(own[image], wanted[image], static_cast<double>(head.input.longest())))
      places.push_back(image * own.size(1) + row);
  }
  const at::Tensor order = to_device(int_tensor(places), outputs[0].device());
  for (at::Tensor& output : std::span(outputs).first(2))
    output = output.flatten(0, 1).index_select(0, order).view_as(output);
  return outputs;
}

}  // namespace bitflock
