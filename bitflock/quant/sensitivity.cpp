#include "bitflock/quant/sensitivity.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/base/activity.h"
#include "bitflock/exec/curves.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/quant/precision.h"

namespace bitflock {
namespace {

// A quantizer, and where its error is weighed.
struct Site {
  std::string name;  // in the result
  bool is_weights;
  std::string tensor;
  std::vector<const Node*> quantizers;  // one after the other
  std::optional<Curve> curve;           // its gradient would not tell of what is clipped far away
  at::Tensor weights_error;

  [[nodiscard]] const std::string& weighed_at() const { return curve ? curve->output() : tensor; }
};

at::Tensor rounded_at(const Site& site, at::Tensor values, const Graph& twin) {
  for (const Node* quantizer : site.quantizers) {
    const QuantizerSpec spec = QuantizerSpec::of(*quantizer);
    const at::Tensor scale =
        along_axis(to_device(twin.constant(*quantizer, 1), values.device()), values, spec.axis);
    values = (values / scale)
                 .round_()
                 .clamp_(spec.low - spec.zero_point, spec.high - spec.zero_point)
                 .mul_(scale);
  }
  return values;
}

std::vector<Site> sites_in(const Graph& exact, const Graph& twin) {
  const Links links(exact);
  const Links twin_links(twin);
  const Flow flow(exact);
  std::vector<Site> sites;
  for (const Node& node : twin.nodes) {
    const std::string tensor = node.op == kQuantizer ? node.inputs[0] : "";
    if (!flow.is_activation(tensor)) continue;
    Site& site = sites.emplace_back(
        Site{tensor, false, tensor, {&node}, Curve::after(exact, links, tensor)});
    for (const Node* narrower : twin_links.readers(node.outputs[0])) {
      if (narrower->op == kQuantizer) site.quantizers.push_back(narrower);
    }
  }
  for (const Node* layer : quantizable_layers(exact)) {
    const Node* quantizer = twin_links.producer(twin_links.producer(layer->outputs[0])->inputs[1]);
    if (quantizer == nullptr) continue;
    Site& site = sites.emplace_back(Site{layer->outputs[0], true, layer->inputs[1], {quantizer}});
    site.weights_error =
        rounded_at(site, twin.constant(*quantizer, 0), twin) - exact.constant(*layer, 1);
  }
  return sites;
}

// The effects of a channel's errors are added up before they are squared, since flat regions and
// pooling make them go together. Channels count as independent, which steadies the estimate.
double damage_of(const at::Tensor& effects, const Site& site) {
  at::Tensor sums = effects;
  if (site.is_weights) {
    sums = effects.movedim(QuantizerSpec::of(*site.quantizers[0]).axis, 0).flatten(1).sum(1);
  } else if (effects.dim() > 2) {
    const Ints axes = counting(effects.dim());
    sums = effects.sum(effects.dim() == 3 ? Ints{1} : Ints(axes.begin() + 2, axes.end()));
  }
  const auto damage = sums.square().sum(at::kDouble).item<double>();
  constexpr double kRuinous = 1e30;
  return damage < kRuinous ? damage : kRuinous;
}

// `values` are those of the site's tensor, and `weighed` those where its error is weighed.
at::Tensor error_at(const Site& site, const at::Tensor& values, const at::Tensor& weighed,
                    const Graph& exact, const Graph& twin) {
  if (site.is_weights) return to_device(site.weights_error, weighed.device());
  const at::Tensor rounded = rounded_at(site, values, twin);
  return (site.curve ? site.curve->formula(exact)(rounded) : rounded) - weighed;
}

// With random signs, the square of one sum of the stakes is on average the sum of all their
// squares.
at::Tensor probe_of(const Tensors& ends, const std::vector<double>& allowances, Key key,
                    const Task& task) {
  Tensors plain_ends;
  for (const at::Tensor& end : ends) plain_ends.push_back(end.detach());
  const at::Generator random = at::detail::createCPUGenerator(key.bits());
  at::Tensor probe = at::scalar_tensor(0, ends[0].device());
  for (std::size_t i = 0; const Stake& stake : task.stakes(ends, plain_ends)) {
    const at::Tensor signs = at::randint(2, stake.values.sizes(), random, at::kFloat) * 2 - 1;
    const at::Tensor sum = (stake.values * to_device(signs, stake.values.device())).sum();
    if (const double allowance = allowances[i++]; allowance > 0)
      probe = probe + sum.to(probe.device()) / std::sqrt(allowance);
  }
  return probe;
}

template <class Figures>
std::vector<double> summed_over(ActivationCache& cache, Fleet& fleet, Figures figures) {
  std::vector<double> sums;
  for (auto fronts = cache.fronts().pointers(); !fronts.done();) {
    if (fleet.stop_signal() != 0) throw Stopped(fleet.stop_signal());
    for (const std::vector<double>& own : fleet.gather(fronts.next(), figures)) {
      sums.resize(own.size());
      std::ranges::transform(sums, own, sums.begin(), std::plus());
    }
  }
  return sums;
}

}  // namespace

Sensitivity sensitivity_of(const Model& exact, const Graph& twin, std::int64_t images,
                           const CalibrationContext& context) {
  set_activity("weighing the quantizers");
  PlainSlices slices = context.few(images);
  slices.slice_size = 1;  // all its activations and their gradients are in memory at once
  ActivationCache cache(exact, context.ends, slices, context.fleet);
  const Graph& graph = cache.graph();
  const std::vector<Site> sites = sites_in(graph, twin);

  Model model = cache.part(graph, 0, context.ends);
  const ActivationCache::Part whole(model, context.fleet.threads());
  const std::vector<double> allowances =
      summed_over(cache, context.fleet, [&](const ActivationCache::Front* front) {
        const Tensors ends = whole(front->exact);
        std::vector<double> own;
        for (const Stake& stake : context.task.stakes(ends, ends)) own.push_back(stake.allowance);
        return own;
      });

  Request request{.wanted = context.ends};
  for (const Site& site : sites) {
    request.wanted.insert(request.wanted.end(), {site.tensor, site.weighed_at()});
    if (site.is_weights && std::ranges::count(request.trainable, site.tensor) == 0)
      request.trainable.push_back(site.tensor);
  }
  model.runtime.gradients = Gradients::float32;
  const Executor executor(model.graph, model.runtime, request);
  const Parameters parameters = executor.prepare(context.fleet.threads());
  const std::vector<double> damages =
      summed_over(cache, context.fleet, [&](const ActivationCache::Front* front) {
        Feeds feeds = front->exact;
        for (auto& [name, feed] : feeds)
          feed = feed.detach().requires_grad_(feed.is_floating_point());
        const Tensors all = executor.run(parameters, feeds);
        const Tensors ends(all.begin(), all.begin() + std::ssize(context.ends));
        const at::Tensor probe = probe_of(ends, allowances, front->key, context.task);
        Tensors weighed;
        for (std::size_t i = ends.size() + 1; i < all.size(); i += 2)
          weighed.push_back(all[i].requires_grad() ? all[i] : all[i].detach().requires_grad_());
        const Tensors gradients =
            gradients_of(probe, at::scalar_tensor(1, probe.device()), weighed);
        std::vector<double> own;
        for (const Site& site : sites) {
          const std::size_t i = own.size();
          const at::Tensor error =
              error_at(site, all[ends.size() + 2 * i].detach(), weighed[i].detach(), graph, twin);
          own.push_back(damage_of(error * gradients[i], site));
        }
        return own;
      });

  Sensitivity found;
  for (std::size_t i = 0; i < sites.size(); ++i)
    (sites[i].is_weights ? found.weights : found.activations)[sites[i].name] = damages[i];
  return found;
}

}  // namespace bitflock
