#include <array>

#include "bitflock/commands/unused_settings.h"
#include "bitflock/data/white_level.h"
#include "bitflock/exec/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/tasks/array_writer.h"

namespace bitflock {
namespace {

Tensors run_on_arrays(Model model, const std::string& path, Fleet& fleet) {
  const std::vector<StoredArray> stored = arrays_for_inputs(StoredArray::all_in(path), model.graph);
  Tensors arrays;
  for (const Port& port : model.graph.inputs) {
    at::Tensor array = stored[arrays.size()].read();
    const bool batched = has_batch_axis(model.graph, port);
    if (batched && port.shape && array.dim() + 1 == std::ssize(*port.shape))
      array = array.unsqueeze(0);
    if (!fits(port, array.sizes().vec(), batched ? 1 : 0))
      throw InputError("array '{}' is {}, but the model's input is {}",
                       stored[arrays.size()].name(), array.sizes().vec(), port.shape_text());
    if (port.shape && !fits(port, array.sizes().vec(), 0))
      model.runtime.batching = {port.shape->front().size, false};
    arrays.push_back(array);
  }
  return FixedModel(model, fleet.threads(), model.graph.output_names())(arrays);
}

std::string predict_arrays(const Job& job, const Names& paths, const Model& model,
                           PredictionFolder& out, Fleet& fleet) {
  return fleet.once([&] {
    ArrayWriter writer(paths, job.inputs.size() > 1, model.graph, out);
    std::string written;
    for (const std::string& path : paths) {
      Names arrays;
      for (const at::Tensor& output : run_on_arrays(model, path, fleet)) {
        arrays.push_back(serialize_npy(output));
      }
      written += writer.write(arrays);
    }
    return written;
  });
}

Names find_images(const Names& inputs, const Settings& settings, Fleet& fleet) {
  const std::string listed = fleet.once([&] {
    Names files;
    for (const std::string& input : inputs) {
      const Names found = fs::is_directory(input)
                              ? without_predictions(list_images(input), input, fleet.voice())
                              : Names{input};
      if (found.empty()) throw InputError("folder '{}' holds no images", input);
      files.insert(files.end(), found.begin(), found.end());
    }
    return as_msgpack(files);
  });
  auto files = Json::from_msgpack(listed).get<Names>();
  if (!skips_damaged(settings)) return files;
  const Listing whole = without_damaged({.splits = {{"all", {.files = FileList(files)}}}}, fleet);
  name_skipped(whole, fleet.voice());
  const FileList& kept = whole.splits.at("all").files;
  files.resize(kept.size());
  for (std::size_t i = 0; i < kept.size(); ++i) files[i] = kept[i];
  return files;
}

std::string predict_images(Job job, const Names& inputs, const Graph& graph, PredictionFolder& out,
                           Fleet& fleet, Progress& progress) {
  const SourceModel source = open_without_data(job, graph, fleet, progress);
  const Names files = find_images(inputs, job.settings, fleet);
  settle_white(FileList(files), job.settings, progress);
  require_effective(job.given, std::array{Recipe::Stage{job.command, job.settings}});
  return source.handler->predict({source, job.settings, files, out, fleet, progress});
}

}  // namespace

std::string run_predict(const Job& job, Fleet& fleet, Progress& progress) {
  const Graph graph = fold_batch_norm(load_model(model_source(job), fleet).graph);
  require_trained(graph, job);
  Names arrays;
  Names images;
  for (const std::string& input : job.inputs)
    (has_array_extension(input) ? arrays : images).push_back(input);
  PredictionFolder out(job);
  Settings settings = job.settings;
  std::string result =
      predict_arrays(job, arrays, {graph, runtime_for(settings, fleet)}, out, fleet);
  if (!images.empty()) result += predict_images(job, images, graph, out, fleet, progress);
  fleet.once([&] { out.finish(); });
  return result;
}

}  // namespace bitflock
