#include <ATen/TensorOperators.h>
#include <ATen/ops/mse_loss.h>

#include "bitflock/codec/quality.h"
#include "bitflock/tasks/codec/codec.h"

namespace bitflock {
namespace {

// The graph's outputs are the reconstruction, and then likelihoods.
class Codec : public Task {
 public:
  Codec(double lambda, bool by_ssim) : lambda_(lambda), by_ssim_(by_ssim) {}

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return graph.output_names();
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    constexpr double kLevels = 255;
    const at::Tensor& images = slice.inputs.front();
    at::Tensor loss = by_ssim_
                          ? (1 - ms_ssim(tensors[0], images)).sum() * lambda_
                          : at::mse_loss(tensors[0], images) *
                                (lambda_ * kLevels * kLevels * static_cast<double>(slice.size()));
    for (std::size_t i = 1; i < tensors.size(); ++i)
      loss = loss - tensors[i].log2().sum() / (images.size(2) * images.size(3));
    return loss;
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& /*tensors*/,
                                        const Tensors& /*teachers*/) const override {
    throw std::logic_error("a codec has no teacher");
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& /*reference*/,
                            const Slice& slice) const override {
    return {label_loss(outputs, slice).item<double>(), static_cast<double>(slice.size())};
  }

  // Only to judge crops by, in training. What is reported comes from real files.
  [[nodiscard]] Metrics metrics(const Tally& total) const override {
    return {{"rating", -total[0] / total[1]}};
  }

 private:
  double lambda_;
  bool by_ssim_;
};

}  // namespace

std::unique_ptr<Task> codec_task(double lambda, bool by_ssim) {
  return std::make_unique<Codec>(lambda, by_ssim);
}

}  // namespace bitflock
