#include "bitflock/tasks/handler.h"

#include <ranges>

#include "bitflock/exec/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/targets/outside_runtime.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/train/sweep.h"

namespace bitflock {

void PredictRequest::sweep(const std::function<Json(const Slice&)>& look,
                           const std::function<void(const std::string&, const Json&)>& take) const {
  auto file = files.begin();
  const PlainSlices slices{images(), source.how, settings.integer("train.slice")};
  sweep_samples(slices, fleet, progress, "predicting", [&](const Batch<Slice>& batch) {
    const auto results =
        fleet.gather(batch, [&](const Slice& slice) { return as_msgpack(look(slice)); });
    fleet.once([&] {
      for (const std::string& result : results) {
        for (const Json& image : Json::from_msgpack(result)) take(*file++, image);
      }
    });
  });
}

std::string PredictRequest::write_list(Json predictions, const Json& more) const {
  Json list = {{"format", 1}};
  list.update(more);
  list["predictions"] = std::move(predictions);
  out.write(kPredictionsFile, json_text(list));
  return fmt::format("wrote {}\n", (out.path() / kPredictionsFile).string());
}

Illustrations IllustrateRequest::draw_each(const Draw& draw) const {
  const FixedModel network({fold_batch_norm(model.graph), model.runtime}, threads);
  std::vector<std::vector<Picture>> each(slices.count());
  threads.for_each(slices.count(), [&](std::int64_t index) {
    const Slice slice = slices.load(index);
    each[index] = draw(index, slice, network(slice.to(model.runtime.device).inputs));
  });
  Illustrations all;
  std::ranges::move(each | std::views::join, std::back_inserter(all.pictures));
  return all;
}

std::string IllustrateRequest::class_name(std::int64_t label) const {
  return label < std::ssize(source.classes) ? source.classes[label] : std::to_string(label);
}

Image IllustrateRequest::thumbnail(const Image& image, std::int64_t side) {
  const std::int64_t longest = image.size().longest();
  const auto scaled = [&](std::int64_t own) {
    return std::max<std::int64_t>(1, own * side / longest);
  };
  return to_rgb(resize(image, {scaled(image.height), scaled(image.width)}));
}

Dataset TaskHandler::match_data(const Matching& matching) {
  return open_dataset(matching.listing, matching.source.classes, false, matching.source.model.graph,
                      ReadingOptions::of(matching.job.settings));
}

Metrics TaskHandler::score(const ScoreRequest& request) const {
  const auto& [model, original, task, slices, fleet, progress, is_timed, outside] = request;
  if (outside == nullptr) {
    if (!slices.samples.labelled() && !original)
      progress.note(
          "note: without labels there is no accuracy; train.teacher=FLOAT.onnx compares with a "
          "float model");
    return evaluate({model}, original, task, slices, fleet, progress).models.front();
  }
  const Names wanted = network_outputs(model.graph);
  return evaluate_forward(
      [&](const Tensors& inputs) {
        return request.outside->run_slice(request.model, inputs, wanted);
      },
      original, task, slices, fleet, progress);
}

}  // namespace bitflock
