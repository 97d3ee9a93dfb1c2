#include "bitflock/train/learner.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/scalar_tensor.h>

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/device/gpu_parameters.h"
#include "bitflock/train/flat_layout.h"

namespace bitflock {
namespace {

constexpr double kStatisticsMomentum = 0.1;
constexpr const char* kWeights = "weights";
constexpr const char* kAverage = "average";

Features features_for(const Training& training) {
  if (!training.teacher || training.layerwise == 0) return {};
  return Features::shared_by(training.student.graph, training.teacher->graph);
}

Names joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Request request_for(const Training& training, const Losses& task, const Features& features) {
  Request request{.wanted = joined(task.loss_tensors(training.student.graph), features.of_student)};
  for (const Node& node : training.student.graph.nodes) {
    if (node.op != kLiveBatchNorm) continue;
    request.wanted.insert(request.wanted.end(), {node.outputs[1], node.outputs[2]});
    request.changing.insert(request.changing.end(), {node.inputs[3], node.inputs[4]});
  }
  for (const Trainable& trainable : training.trainable) request.trainable.push_back(trainable.name);
  return request;
}

}  // namespace

Learner::Learner(const Training& training, const Losses& task, Fleet& fleet)
    : training_(training),
      task_(task),
      fleet_(fleet),
      features_(features_for(training)),
      request_(request_for(training, task, features_)),
      executor_(training.student.graph, training.student.runtime, request_),
      optimizer_(training.optimizer, training.trainable, initializers(request_.trainable)) {
  if (training.teacher) {
    const Model& teacher = *training.teacher;
    teacher_.emplace(teacher, fleet.threads(),
                     joined(task.loss_tensors(teacher.graph), features_.of_teacher));
  }
  if (!training.head_weights.empty()) heads_.emplace(training.head_weights, training.adapts_heads);
  for (const std::string& name : training.teacher_share < 1 ? task.loss_parts() : Names{})
    loss_parts_.emplace_back(name + "_loss", 0);
  if (training.average == 0) return;
  for (const std::string& name : joined(request_.trainable, request_.changing))
    average_[name] = executor_.initializer(name).detach().clone();
}

double Learner::step(const Batch<Slice>& batch, std::int64_t number, double rate_factor) {
  const bool settled = number >= training_.norm_steps;
  for (const Node& node : training_.student.graph.nodes) {
    if (node.op == kLiveBatchNorm && node.has_input(5))
      executor_.fill(node.inputs[5], settled ? 1 : 0);
  }
  const Parameters parameters = executor_.prepare(fleet_.threads());
  const Tensors running = initializers(request_.changing);
  const auto images = static_cast<double>(training_.batches.slicing(number).images);
  const std::vector<double> known = heads_ ? count_known(batch) : std::vector<double>{};
  if (heads_) head_factors_ = heads_->factors(known);
  Tensors sums = sum_slices(batch, parameters, images);
  if (heads_) heads_->update(sums[sums.size() - 2], known);

  const auto loss = sums.back().item<double>();
  if (!std::isfinite(loss))
    throw Diverged(fmt::format("the loss is {} at step {}", loss, number + 1));
  if (!loss_parts_.empty()) {
    const at::Tensor parts = sums[sums.size() - 2].cpu();
    for (std::int64_t i = 0; auto& [name, value] : loss_parts_)
      value = parts[i++].item<double>() / images;
  }
  // The first batches count fully, so that a short run does not keep made-up initial values.
  const double momentum = std::max(
      kStatisticsMomentum, training_.fresh_statistics ? 1 / static_cast<double>(number + 1) : 0);
  together([&] {
    for (std::size_t i = 0; i < running.size() && !settled; ++i)
      gpu::blend(running[i], sums[parameters.leaves().size() + i], momentum);
  });
  sums.resize(parameters.leaves().size());
  const Tensors gradients = executor_.backward(parameters, sums, fleet_.threads());
  if (training_.clip > 0) clip(gradients);
  const double rate = training_.schedule.rate(number) * rate_factor;
  together([&] { update(gradients, number, rate); });
  finish_step(number, rate);
  return loss;
}

void Learner::finish_step(std::int64_t number, double rate) {
  const double done = static_cast<double>(number) / static_cast<double>(training_.schedule.steps);
  together([&] {
    fleet_.threads().for_each(std::ssize(training_.trainable), [&](std::int64_t index) {
      const Trainable& trainable = training_.trainable[index];
      if (trainable.damp) trainable.damp(executor_, rate * done);
      if (trainable.constrain) trainable.constrain(executor_);
    });
  });
  // Early on it forgets quickly. That goes by the step, so a resumed run averages alike.
  const double decay =
      std::min(training_.average, static_cast<double>(number) / static_cast<double>(number + 10));
  together([&] {
    for (const auto& [name, mean] : average_)
      gpu::blend(mean, executor_.initializer(name), 1 - decay);
  });
}

void Learner::together(const std::function<void()>& work) const {
  gpu::Together kernels(fleet_.device());
  work();
  kernels.launch();
}

void Learner::update(const Tensors& gradients, std::int64_t number, double rate) {
  fleet_.threads().for_each(std::ssize(gradients), [&](std::int64_t index) {
    if (!shared_.contains(index)) optimizer_.update(index, gradients[index], number, rate);
  });
  const std::vector<std::size_t> indices(shared_.begin(), shared_.end());
  Tensors weights;
  for (const std::size_t index : indices)
    weights.push_back(executor_.initializer(request_.trainable[index]));
  fleet_.update_rows(weights, [&](std::size_t i, Share rows) {
    optimizer_.update(indices[i], gradients[indices[i]], number, rate, rows);
  });
}

Ints Learner::share_rows(const Parameters& parameters, const std::vector<std::size_t>& leaves) {
  Ints rows(leaves.size() + 1);
  // Clipping needs the whole gradient, and a GPU updates faster than it exchanges.
  if (training_.clip > 0 || !fleet_.device().is_cpu()) return rows;
  for (std::size_t part = 0; part < leaves.size(); ++part) {
    const std::vector<std::size_t> sources = executor_.rowwise_sources(parameters, leaves[part]);
    if (!sources.empty()) rows[part] = parameters.leaves()[leaves[part]].size(0);
    shared_.insert(sources.begin(), sources.end());
  }
  return rows;
}

void Learner::gather_state() {
  Tensors moments;
  for (const auto& [group, tensors] : optimizer_.state()) {
    for (const std::size_t index : shared_)
      moments.push_back(tensors.at(request_.trainable[index]));
  }
  fleet_.update_rows(moments);
}

void Learner::clip(const Tensors& gradients) {
  if (!fleet_.device().is_cpu()) {
    gpu::clip(gradients, training_.clip);
    return;
  }
  Tensors lengths(gradients.size());
  fleet_.threads().for_each(std::ssize(gradients),
                            [&](std::int64_t i) { lengths[i] = gradients[i].norm(); });
  const double factor = training_.clip / at::stack(lengths).norm().item<double>();
  if (factor >= 1) return;
  fleet_.threads().for_each(std::ssize(gradients),
                            [&](std::int64_t i) { gradients[i].mul_(factor); });
}

std::vector<double> Learner::count_known(const Batch<Slice>& batch) {
  std::vector<double> known(training_.head_weights.size());
  for (const auto& own :
       fleet_.gather(batch.preview(), [](const Slice& slice) { return slice.known; }))
    std::ranges::transform(known, own, known.begin(), std::plus{});
  return known;
}

Tensors Learner::sum_slices(const Batch<Slice>& batch, const Parameters& parameters,
                            double batch_images) {
  Tensors examples = parameters.leaves();
  std::ranges::copy(initializers(request_.changing), std::back_inserter(examples));
  if (heads_) examples.push_back(head_factors_);
  if (!loss_parts_.empty()) examples.push_back(at::zeros({std::ssize(loss_parts_)}));
  examples.push_back(at::scalar_tensor(0));
  // A GPU's exchanges do not overlap its work, so they would gain nothing from parts.
  const FlatLayout layout(examples, fleet_.device().is_cpu() ? parameters.leaves().size() : 0);
  const std::vector<std::size_t>& apart = layout.apart();
  const auto compute = [&](const Slice& slice, const Fleet::Emit& emit) {
    Parameters own = parameters;
    std::vector<bool> sent(apart.size());
    const auto send = [&](std::size_t part, const at::Tensor& gradient) {
      emit(part, FlatLayout::flat(gradient));
      sent[part] = true;
    };
    for (std::size_t part = 0; part < apart.size(); ++part)
      executor_.divert(own, apart[part], std::bind_front(send, part));
    emit(apart.size(), layout.packed_from(own.leaves(), fleet_.device(), [&] {
      const Tensors results = learn_from(slice, own, batch_images);
      for (std::size_t part = 0; part < apart.size(); ++part) {
        // The loss does not depend on it.
        if (!sent[part]) send(part, at::zeros_like(own.leaves()[apart[part]]));
      }
      return results;
    }));
  };
  return layout.unpack(fleet_.sum_parts(batch, share_rows(parameters, apart), compute));
}

std::map<std::string, NamedTensors> Learner::state() const {
  std::map<std::string, NamedTensors> groups = optimizer_.state();
  for (const Names* names : {&request_.trainable, &request_.changing}) {
    for (const std::string& name : *names) groups[kWeights][name] = executor_.initializer(name);
  }
  if (!average_.empty()) groups[kAverage] = average_;
  if (heads_) groups["heads"] = {{"losses", heads_->state()}};
  return groups;
}

NamedTensors Learner::weights() const {
  NamedTensors copies = state().at(average_.empty() ? kWeights : kAverage);
  for (auto& [name, value] : copies) value = value.cpu().clone(at::MemoryFormat::Contiguous);
  return copies;
}

// A quantizer clips NaN away, so the loss alone would not show this.
void Learner::check() const {
  const NamedTensors weights = state().at(kWeights);
  for (const auto& [name, value] : weights) {
    if (!value.isfinite().all().item<bool>())
      throw Diverged(fmt::format("training made '{}' infinite or NaN", name));
  }
}

Tensors Learner::initializers(const Names& names) const {
  Tensors tensors;
  for (const std::string& name : names) tensors.push_back(executor_.initializer(name));
  return tensors;
}

Tensors Learner::learn_from(const Slice& slice, const Parameters& parameters,
                            double batch_images) const {
  Tensors taught;
  if (teacher_) {
    const InTf32 quicker(fleet_.device());
    taught = (*teacher_)(slice.inputs);
  }
  const Tensors computed =
      executor_.run(parameters, feeds_for(training_.student.graph, slice.inputs), slice.key);
  const auto first_statistic = computed.end() - std::ssize(request_.changing);
  const auto first_feature = first_statistic - std::ssize(features_.of_student);
  const Tensors tensors(computed.begin(), first_feature);
  const double share = training_.teacher_share;
  at::Tensor loss = at::scalar_tensor(0, fleet_.device());
  if (const std::size_t count = features_.of_teacher.size(); count > 0) {
    for (std::size_t i = 0; i < count; ++i)
      keep_channels(taught[taught.size() - count + i], features_.of_teacher[i], training_.kept);
    loss = relative_error({first_feature, first_statistic}, std::span(taught).last(count)) *
           (training_.layerwise * share / batch_images);
    taught.resize(taught.size() - count);
  }
  if (teacher_) loss = loss + task_.teacher_loss(tensors, taught) * (share / batch_images);
  const at::Tensor of_labels = share < 1 ? task_.label_loss(tensors, slice) : at::Tensor();
  if (heads_) {
    loss = loss + (of_labels * to_device(head_factors_, fleet_.device())).sum() * (1 - share);
  } else if (share < 1) {
    loss =
        loss + (loss_parts_.empty() ? of_labels : of_labels.sum()) * ((1 - share) / batch_images);
  }

  Tensors results = gradients_if_any(loss, at::ones_like(loss), parameters.leaves());
  for (std::size_t i = 0; i < request_.changing.size(); ++i) {
    // A model that runs in pieces gives a row for each.
    const at::Tensor rows = first_statistic[static_cast<std::ptrdiff_t>(i)].detach().reshape(
        {-1, executor_.initializer(request_.changing[i]).numel()});
    results.push_back(rows.mean(0) * (static_cast<double>(slice.size()) / batch_images));
  }
  if (heads_ || !loss_parts_.empty()) results.push_back(of_labels.detach());
  results.push_back(loss.detach());
  return results;
}

}  // namespace bitflock
