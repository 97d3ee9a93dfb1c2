#include <fmt/ranges.h>

#include <cctype>

#include "bitflock/base/text.h"
#include "bitflock/data/array_file.h"
#include "bitflock/data/listing.h"
#include "bitflock/data/npy.h"
#include "bitflock/data/white_level.h"
#include "bitflock/graph/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/run/coding.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/damaged_images.h"
#include "bitflock/run/detector.h"
#include "bitflock/run/model_file.h"
#include "bitflock/run/predict_boxes.h"
#include "bitflock/run/predict_maps.h"
#include "bitflock/run/predicted_files.h"
#include "bitflock/run/report.h"
#include "bitflock/run/subject.h"
#include "bitflock/run/unused_settings.h"
#include "bitflock/run/workspace.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

// In a file's name. With `keeps_odd`, only what cannot be in one is replaced.
std::string made_safe(std::string name, bool keeps_odd) {
  constexpr std::size_t kLongest = 200;
  name.resize(std::min(name.size(), kLongest));
  const auto is_replaced = [&](unsigned char letter) {
    return keeps_odd ? letter == '/' || letter == 0
                     : letter < 0x80 && std::isalnum(letter) == 0 && letter != '-';
  };
  std::ranges::replace_if(name, is_replaced, '_');
  return name;
}

// Writes raw outputs as .npy files, under names that are safe and that differ.
class ArrayWriter {
 public:
  /// For each of the `inputs`, whose stems go in front of the names if they are `named`.
  ArrayWriter(const Names& inputs, bool named, const Graph& graph, PredictionFolder& out)
      : out_(out) {
    const std::size_t outputs = graph.outputs.size();
    const Names stems = distinct_stems(inputs);
    names_ = distinct_names(inputs.size() * outputs, 2, [&](std::size_t index, int level) {
      const std::string& output = graph.outputs[index % outputs].name;
      return made_safe(named ? stems[index / outputs] + "_" + output : output, level > 0);
    });
    for (std::string& name : names_) name += ".npy";
    out.claim(names_, inputs);
  }

  /// Those of the next input. Returns a line for each file.
  std::string write(const Names& arrays) {
    std::string written;
    for (const std::string& array : arrays) {
      const std::string& name = names_.at(next_++);
      out_.write(name, array);
      written += fmt::format("wrote {}\n", (out_.path() / name).string());
    }
    return written;
  }

 private:
  PredictionFolder& out_;
  Names names_;
  std::size_t next_ = 0;
};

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
  return FixedModel(model, fleet.lanes(), model.graph.output_names())(arrays);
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
    std::string bytes;
    Json::to_msgpack(files, bytes);
    return bytes;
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

// For each image, the task's description or else the raw outputs.
Json predict_slice(const Slice& slice, const FixedModel& model, const Graph& graph,
                   const Task* describer) {
  Json images = Json::array();
  if (describer != nullptr) {
    for (const std::string& description : describer->describe(graph, model(slice.inputs)))
      images.push_back(Json::parse(description));
    return images;
  }
  // Singly, since a tail's outputs need not have a row for each image.
  for (const at::Tensor& image : slice.inputs.front().split(1)) {
    Names arrays;
    const Tensors outputs = model({image});
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const auto& declared = graph.outputs[i].shape;
      arrays.push_back(serialize_npy(
          declared && outputs[i].dim() > std::ssize(*declared) ? outputs[i][0] : outputs[i]));
    }
    images.push_back(arrays);
  }
  return images;
}

std::string predict_images(const Job& job, const Names& inputs, Graph graph, PredictionFolder& out,
                           Fleet& fleet, Progress& progress) {
  Settings settings = job.settings;
  if (is_codec(graph)) {
    settings.fill("task", "codec");
    require_effective(job.given, std::array{Recipe::Stage{job.command, settings}});
    return predict_codec(job, {std::move(graph), runtime_for(settings, fleet)},
                         find_images(inputs, job.settings, fleet), out, fleet, progress);
  }
  const Subject subject = open_without_data(job, std::move(graph), settings, fleet, progress);
  const Names files = find_images(inputs, settings, fleet);
  settle_white(FileList(files), settings, progress);
  require_effective(job.given, std::array{Recipe::Stage{job.command, settings}});
  if (subject.head) {
    fill_thresholds(subject, false, settings);
    fill_class_ids(subject, settings);
    return predict_boxes(subject, settings, files, out, fleet, progress);
  }
  if (!subject.maps.empty()) return predict_maps(subject, settings, files, out, fleet, progress);
  const std::unique_ptr<Task> task =
      settings.text("task") == "distill" ? nullptr : subject.task(settings);
  const FixedModel model(subject.model, fleet.lanes(),
                         task ? Names{} : subject.model.graph.output_names());
  std::optional<ArrayWriter> writer;
  fleet.once([&] {
    if (task) {
      out.claim({kPredictionsFile}, files);
    } else {
      writer.emplace(files, true, subject.model.graph, out);
    }
  });

  Json predictions = Json::array();
  std::string lines;
  auto file = files.begin();
  const auto record = [&](const Json& image) {
    if (writer) return writer->write(image.get<Names>());
    Json& entry = predictions.emplace_back(Json{{"image", as_utf8(*file)}});
    entry.update(image);
    return fmt::format(
        "{}: {} ({:.1f}%)\n", *file, image["name"].get<std::string>(),
        image["probability"].is_number() ? 100 * image["probability"].get<double>() : NAN);
  };
  const PlainSlices slices{Samples(image_files(FileList(files), ReadingOptions::of(settings)), {}),
                           subject.how, settings.integer("train.slice")};
  sweep_samples(slices, fleet, progress, "predicting", [&](const Batch<Slice>& batch) {
    const auto results = fleet.gather(batch, [&](const Slice& slice) {
      return Json::to_msgpack(predict_slice(slice, model, subject.model.graph, task.get()));
    });
    fleet.once([&] {
      for (const auto& result : results) {
        for (const Json& image : Json::from_msgpack(result)) {
          lines += record(image);
          ++file;
        }
      }
    });
  });
  return fleet.once([&] {
    if (predictions.empty()) return lines;
    out.write(kPredictionsFile, json_text({{"format", 1}, {"predictions", predictions}}));
    return fmt::format("{}wrote {}\n", lines, (out.path() / kPredictionsFile).string());
  });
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
