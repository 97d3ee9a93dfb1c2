#include <ATen/TensorOperators.h>

#include "bitflock/exec/flow.h"
#include "bitflock/tasks/array_writer.h"
#include "bitflock/tasks/table.h"
#include "bitflock/train/features.h"

namespace bitflock {
namespace {

// Probabilities, nearly all of which are next to nothing.
bool holds_scores(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
         tensor.min().item<float>() >= 0 && tensor.max().item<float>() <= 1 &&
         tensor.mean().item<float>() < 0.02;
}

// Any model, without labels: all that counts is staying close to the float model's outputs.
class Distill : public Task {
 public:
  explicit Distill(bool picks) : picks_(picks) {}
  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return network_outputs(graph);
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& /*tensors*/,
                                      const Slice& /*slice*/) const override {
    throw InputError("task distill has no labels to learn from; leave train.distill at 1");
  }

  // Each output's error relative to its power, so that small outputs count as much as large ones.
  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    return relative_error(tensors, teachers) * static_cast<double>(tensors.size());
  }

  [[nodiscard]] Tally tally(const Tensors& /*outputs*/, const Tensors& /*reference*/,
                            const Slice& /*slice*/) const override {
    return {};
  }
  [[nodiscard]] Metrics metrics(const Tally& /*total*/) const override { return {}; }

  // Which of two neighbouring candidates wins does not matter to NMS or TopK, yet it
  // would be most of the error in their scores.
  [[nodiscard]] Tensors parts(const Tensors& tensors) const override {
    Tensors sorted = tensors;
    for (at::Tensor& tensor : sorted) {
      if (!picks_ || tensor.dim() < 2 || tensor.dim() > 3) continue;
      const std::int64_t candidates = tensor.size(-1) > tensor.size(1) ? -1 : 1;
      tensor = std::get<0>(tensor.cpu().sort(candidates));
    }
    return sorted;
  }

  [[nodiscard]] std::vector<Stake> stakes(const Tensors& tensors,
                                          const Tensors& exact) const override {
    // A YOLO's scores are this close where it loses half a point of AP.
    constexpr double kDecibelsOfScores = 16;
    const Tensors own = parts(tensors);
    const Tensors truths = parts(exact);
    std::vector<Stake> all = Task::stakes(own, truths);
    for (std::size_t i = 0; i < all.size() && picks_; ++i) {
      if (holds_scores(truths[i])) all[i] = stake_at(kDecibelsOfScores, own[i], truths[i]);
    }
    return all;
  }

 private:
  bool picks_;
};

class AnyModel : public TaskHandler {
 public:
  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& source,
                                           const Settings& /*settings*/) const override {
    return std::make_unique<Distill>(
        std::ranges::any_of(source.model.graph.nodes, [](const Node& node) {
          return has_trait(node, kRanks) || node.op.find("NMS") != std::string::npos;
        }));
  }

  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    const Graph& graph = request.source.model.graph;
    const FixedModel model(request.source.model, request.fleet.threads(), graph.output_names());
    std::unique_ptr<ArrayWriter> writer;
    request.fleet.once(
        [&] { writer = std::make_unique<ArrayWriter>(request.files, true, graph, request.out); });
    const auto look = [&](const Slice& slice) {
      Json images = Json::array();
      // Singly, since the outputs of post-processing need not have a row for each image.
      for (const at::Tensor& image : slice.inputs.front().split(1)) {
        Names arrays;
        for (const at::Tensor& output : model({image})) {
          const auto& declared = graph.outputs[arrays.size()].shape;
          arrays.push_back(
              serialize_npy(declared && output.dim() > std::ssize(*declared) ? output[0] : output));
        }
        images.push_back(arrays);
      }
      return images;
    };
    std::string lines;
    request.sweep(look, [&](const std::string&, const Json& arrays) {
      lines += writer->write(arrays.get<Names>());
    });
    return request.fleet.once([&] { return lines; });
  }
};

}  // namespace

TaskRow distill_row() {
  return {.name = "distill",
          .recognise = [](const Recognition&) -> std::unique_ptr<TaskHandler> {
            return std::make_unique<AnyModel>();
          },
          .reads_outputs = false};
}

}  // namespace bitflock
