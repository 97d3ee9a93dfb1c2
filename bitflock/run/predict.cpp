#include <fmt/ranges.h>

#include <cctype>
#include <set>

#include "bitflock/base/text.h"
#include "bitflock/data/array_file.h"
#include "bitflock/data/listing.h"
#include "bitflock/data/npy.h"
#include "bitflock/graph/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/run/coding.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/damaged_images.h"
#include "bitflock/run/detector.h"
#include "bitflock/run/model_file.h"
#include "bitflock/run/predict_boxes.h"
#include "bitflock/run/predict_maps.h"
#include "bitflock/run/report.h"
#include "bitflock/run/subject.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

// Writes raw outputs as .npy files, under names that are safe and that differ.
class ArrayWriter {
 public:
  ArrayWriter(const Job& job, const Graph& graph) : job_(job), outputs_(graph.output_names()) {}

  /// `input` goes in front of the names, unless it is empty. Returns a line for each file.
  std::string write(const std::string& input, const Names& arrays) {
    std::string written;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const fs::path path = fresh_path(
          input.empty() ? outputs_[i] : fs::path(input).stem().string() + "_" + outputs_[i]);
      write_file(path, arrays[i]);
      written += fmt::format("wrote {}\n", path.string());
    }
    return written;
  }

 private:
  fs::path fresh_path(std::string base) {
    constexpr std::size_t kLongest = 200;
    base.resize(std::min(base.size(), kLongest));
    std::ranges::replace_if(
        base,
        [](unsigned char letter) {
          return letter < 0x80 && std::isalnum(letter) == 0 && letter != '-';
        },
        '_');
    for (int number = 1;; ++number) {
      fs::path path = fs::path(job_.out) /
                      (number == 1 ? base + ".npy" : fmt::format("{}_{}.npy", base, number));
      std::error_code missing;
      const bool is_input =
          fs::exists(path, missing) && std::ranges::any_of(job_.inputs, [&](const auto& input) {
            return fs::equivalent(input, path, missing);
          });
      if (!is_input && taken_.insert(path).second) return path;
    }
  }

  const Job& job_;
  Names outputs_;
  std::set<fs::path> taken_;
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
                           ArrayWriter& writer, Fleet& fleet) {
  return fleet.once([&] {
    std::string written;
    for (const std::string& path : paths) {
      Names arrays;
      for (const at::Tensor& output : run_on_arrays(model, path, fleet)) {
        arrays.push_back(serialize_npy(output));
      }
      make_output_folder(job.out);
      written += writer.write(job.inputs.size() > 1 ? path : "", arrays);
    }
    return written;
  });
}

Names find_images(const Names& inputs, const Settings& settings, Fleet& fleet) {
  const std::string listed = fleet.once([&] {
    Names files;
    for (const std::string& input : inputs) {
      const Names found = fs::is_directory(input) ? list_images(input) : Names{input};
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

std::string predict_images(const Job& job, const Names& inputs, Graph graph, ArrayWriter& writer,
                           Fleet& fleet, Progress& progress) {
  Settings settings = job.settings;
  if (is_codec(graph))
    return predict_codec(job, {std::move(graph), runtime_for(settings, fleet)},
                         find_images(inputs, job.settings, fleet), fleet, progress);
  const Subject subject = Subject::open(std::move(graph), settings, fleet);
  const Names files = find_images(inputs, settings, fleet);
  if (subject.head) {
    note_guesses(subject, job.settings, settings, progress);
    settings.fill("detect.confidence", "0.25");
    fill_class_ids(subject, settings);
    return predict_boxes(subject, settings, files, job.out, fleet, progress);
  }
  if (!subject.maps.empty())
    return predict_maps(subject, settings, files, job.out, fleet, progress);
  const std::unique_ptr<Task> task =
      settings.text("task") == "distill" ? nullptr : subject.task(settings);
  const FixedModel model(subject.model, fleet.lanes(),
                         task ? Names{} : subject.model.graph.output_names());
  fleet.once([&] { make_output_folder(job.out); });

  Json predictions = Json::array();
  std::string lines;
  auto file = files.begin();
  const auto record = [&](const Json& image) {
    if (image.is_array()) return writer.write(*file, image.get<Names>());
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
    const fs::path path = fs::path(job.out) / kPredictionsFile;
    write_file(path, json_text({{"format", 1}, {"predictions", predictions}}));
    return fmt::format("{}wrote {}\n", lines, path.string());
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
  ArrayWriter writer(job, graph);
  Settings settings = job.settings;
  std::string result =
      predict_arrays(job, arrays, {graph, runtime_for(settings, fleet)}, writer, fleet);
  if (!images.empty()) result += predict_images(job, images, graph, writer, fleet, progress);
  return result;
}

}  // namespace bitflock
