#include "bitflock/run/quantizing.h"

#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

Model folded_model(const Workspace& work) {
  return {fold_batch_norm(work.subject.model.graph), work.subject.model.runtime};
}

}  // namespace

PlainSlices drawn_slices(const Workspace& work, std::int64_t count) {
  const Samples& samples = work.data.training.size() > 0 ? work.data.training : work.data.scoring;
  return work.slices(
      samples.draw(count, Key(work.job.settings.integer("seed")).with(Purpose::subset)).first);
}

void check_precisions(const Workspace& work) {
  const Settings& settings = work.job.settings;
  Precisions::of(
      settings.list<std::string>("quant.layers").empty() ? Graph{} : folded_model(work).graph,
      settings);
}

Graph calibrate(const Workspace& work, const std::function<double(const Graph&)>& drop_of,
                Fleet& fleet, Progress& progress) {
  const Settings& settings = work.job.settings;
  const Model model = folded_model(work);
  const Precisions precisions = Precisions::of(model.graph, settings);
  Calibration calibration(
      model, precisions,
      {drawn_slices(work, settings.integer("quant.images")), work.task->loss_tensors(model.graph),
       QuantOptions::of(settings), fleet, progress});
  if (!settings.has("quant.max_drop")) return calibration.finished(precisions);
  return quantize_within(
      {settings.real("quant.max_drop"), settings.integer("quant.ranking_images"), drop_of},
      calibration, precisions);
}

std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress) {
  const Settings& settings = work.job.settings;
  const PlainSlices slices = drawn_slices(work, settings.integer("quant.ranking_images"));
  Model model = is_quantized(work.subject.model.graph) ? work.subject.model : folded_model(work);
  const Graph plain = remove_quantizers(model.graph);
  if (slices.samples.size() == 0 || quantizable_layers(plain).empty()) return {};
  const Names ends = work.task->loss_tensors(plain);
  if (!is_quantized(model.graph)) {
    QuantOptions options = QuantOptions::of(settings);
    options.equalize = options.equalize.value_or(false);
    options.correct_bias = false;
    options.rounding = "nearest";
    const Precisions precisions = Precisions::of(model.graph, settings);
    model.graph =
        Calibration(model, precisions, {slices, ends, options, fleet, progress}).plain(precisions);
  }
  return rank_layers(model, ends, slices, fleet, progress);
}

}  // namespace bitflock
