#pragma once

#include "bitflock/data/slices.h"
#include "bitflock/train/model.h"

namespace bitflock {

/// Named figures, in the order in which they are shown.
using Metrics = std::vector<std::pair<std::string, double>>;

/// The name of a figure for one class is that of the figure, this, and the class's.
inline constexpr char kOfClass = '/';

/// What a task needs to know of some images to compute its metrics.
using Tally = std::vector<double>;

/// Losses are summed over a slice's images; the loop divides by the batch.
class Losses {
 public:
  virtual ~Losses() = default;

  /// The tensors that the losses read.
  [[nodiscard]] virtual Names loss_tensors(const Graph& graph) const = 0;
  /// A dense task gives a sum over pixels for each head, which the loop divides by their number. A
  /// loss with named parts gives one for each.
  [[nodiscard]] virtual at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const = 0;
  [[nodiscard]] virtual Names loss_parts() const { return {}; }
  [[nodiscard]] virtual at::Tensor teacher_loss(const Tensors& tensors,
                                                const Tensors& teachers) const = 0;
};

/// Values that decide a task's result, scaled so that their squared errors count alike.
struct Stake {
  at::Tensor values;
  double allowance;  // the sum of those errors at which the result is still as good as in float
};

/// What a model is for: its losses, its metrics, and how its outputs are read.
class Task : public Losses {
 public:
  /// From the graph's outputs. `reference` holds those of the float model, or nothing.
  [[nodiscard]] virtual Tally tally(const Tensors& outputs, const Tensors& reference,
                                    const Slice& slice) const = 0;
  /// Takes in the next slice's. `total` starts empty. As a rule they add up element by element.
  virtual void add(Tally& total, std::span<const double> next) const {
    total.resize(next.size());
    for (std::size_t i = 0; i < next.size(); ++i) total[i] += next[i];
  }
  /// The most important comes first, and higher is better.
  [[nodiscard]] virtual Metrics metrics(const Tally& total) const = 0;

  /// The slice, with what the outputs say of its samples in place of their labels.
  [[nodiscard]] virtual Slice labelled_by(const Tensors& /*outputs*/, Slice slice) const {
    return slice;
  }
  /// From a tally against such labels: the points that a perfect match would have more.
  [[nodiscard]] virtual std::optional<double> shortfall(const Tally& total) const {
    const Metrics figures = metrics(total);
    return figures.empty() ? std::nullopt : std::optional(100 - figures.front().second);
  }
  /// Where the order of the outputs' rows means nothing, they are given that of the float model's.
  [[nodiscard]] virtual Tensors in_order_of(const Tensors& outputs,
                                            const Tensors& /*reference*/) const {
    return outputs;
  }
  /// The loss tensors in pieces whose errors count alike, however large their values are.
  [[nodiscard]] virtual Tensors parts(const Tensors& tensors) const { return tensors; }

  /// From the loss tensors; those of the float model say what matters. As a rule, each is one.
  [[nodiscard]] virtual std::vector<Stake> stakes(const Tensors& tensors,
                                                  const Tensors& exact) const;

  /// For each labelled sample, how badly the outputs fit it. Several numbers are for as many
  /// temperatures, so that a model is not judged by how sure of itself it is.
  [[nodiscard]] virtual std::vector<std::vector<double>> misfits(const Tensors& /*outputs*/,
                                                                 const Slice& /*slice*/) const {
    return {};
  }
  /// The true class and the model's answer in turn, for each labelled thing that it answers.
  [[nodiscard]] virtual Ints confusions(const Tensors& /*outputs*/, const Slice& /*slice*/) const {
    return {};
  }
};

/// For values that must keep so high a signal-to-noise ratio.
Stake stake_at(double decibels, const at::Tensor& values, const at::Tensor& exact);

}  // namespace bitflock
