#include <fmt/ranges.h>

#include <ranges>

#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/drawing.h"
#include "bitflock/data/each_image.h"
#include "bitflock/data/runs.h"
#include "bitflock/tasks/detect/detect.h"
#include "bitflock/tasks/prediction_record.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

constexpr std::int64_t kLargestPicture = 4096;

struct Prediction {
  std::string file;
  std::string name;  // for what is written of it; no two have the same
  Size size;
  Objects objects;
};

std::vector<Prediction> predictions_for(const Names& files) {
  std::vector<Prediction> predictions;
  for (const std::string& name : distinct_stems(files))
    predictions.push_back({files[predictions.size()], name});
  return predictions;
}

// A large image is read and shrunk a band at a time.
Image shrunk(const Samples& samples, std::int64_t index, Size size) {
  constexpr std::int64_t kBandPixels = 1 << 24;
  if (size.longest() <= kLargestPicture) return to_rgb(samples.image(index));
  const std::int64_t factor = (size.longest() + kLargestPicture - 1) / kLargestPicture;
  const auto fewer = [&](std::int64_t pixels) { return (pixels + factor - 1) / factor; };
  const std::int64_t band = factor * std::max<std::int64_t>(1, kBandPixels / size.width / factor);
  Image picture = Image::blank(fewer(size.height), fewer(size.width), 3);
  for (std::int64_t top = 0; top < size.height; top += band) {
    const Box window = {top, 0, std::min(band, size.height - top), size.width};
    picture.paste(
        to_rgb(resize(samples.window(index, window), {fewer(window.height), picture.width})),
        top / factor, 0);
  }
  return picture;
}

Json encoded_mask(const Object& object, Size image) {
  return {{"size", {image.height, image.width}}, {"counts", counts_text(object.mask, image)}};
}

Polygon corners_of(const Object& object) {
  return object.outline.empty() ? Polygon{} : object.outline[0];
}

// What lies between its class and its score, in shares of the image.
std::vector<double> yolo_numbers(Object object, Size image, bool by_mask) {
  if (by_mask) object.outline = {contour_of(object.mask, image)};
  Framing{Rect::of(image), {0, 0, 1, 1}}.move_to_input(object);
  std::vector<double> numbers;
  for (const auto [x, y] : corners_of(object)) numbers.insert(numbers.end(), {x, y});
  if (object.outline.empty())
    numbers = {object.box.x(), object.box.y(), object.box.width(), object.box.height()};
  for (const auto& [at, score] : object.keypoints)
    numbers.insert(numbers.end(), {at.x, at.y, score});
  return numbers;
}

class BoxWriter {
 public:
  BoxWriter(const Head& head, const PredictRequest& request)
      : classes_(request.source.classes),
        ids_(request.settings.list<std::int64_t>("detect.class_ids")),
        wanted_(request.settings.list<std::string>("detect.write")),
        out_(request.out),
        has_masks_(head.extras.kind == Extras::Kind::mask) {}

  [[nodiscard]] bool wants(const char* kind) const { return std::ranges::count(wanted_, kind) > 0; }

  void prepare(const std::vector<Prediction>& predictions, const Names& files) const {
    if (wants("pictures")) require_no_input_in(out_.path() / "pictures", files);
    Names names = {kPredictionsFile};
    if (wants("coco")) names.emplace_back("coco.json");
    for (const Prediction& prediction : predictions) {
      for (const auto& [kind, name] : files_of(prediction)) names.push_back(name);
    }
    out_.claim(names, files);
  }

  [[nodiscard]] std::string picture(Image image, const Prediction& prediction) const {
    const Framing framing{Rect::of(prediction.size), Rect::of(image.size())};
    for (const Object& object : prediction.objects | std::views::reverse) {
      draw_object(image, object, framing, prediction.size,
                  fmt::format("{} {:.0f}", name_of(object), 100 * object.score));
    }
    return encode_jpeg(image);
  }

  void write_picture(const Prediction& prediction, const std::string& bytes) const {
    out_.write(files_of(prediction).at("pictures"), bytes);
  }

  [[nodiscard]] std::string write_lists(const std::vector<Prediction>& predictions,
                                        const PredictRequest& request) const {
    std::string lines;
    Json all = Json::array();
    Json coco = Json::array();
    for (const Prediction& prediction : predictions) {
      lines += fmt::format("{}: {} object(s)\n", prediction.file, prediction.objects.size());
      all.push_back(own_entry(prediction));
      if (wants("coco")) add_coco_entries(prediction, coco);
      write_texts(prediction);
    }
    lines += request.write_list(std::move(all));
    if (wants("coco")) out_.write("coco.json", json_line(coco));

    for (const std::string& kind : wanted_)
      lines += fmt::format("wrote {}\n",
                           (out_.path() / (kind == "coco" ? "coco.json" : kind + "/")).string());
    return lines;
  }

 private:
  [[nodiscard]] std::string name_of(const Object& object) const {
    return classes_.empty() ? std::to_string(object.label) : classes_[object.label];
  }

  // By the kinds that are wanted.
  [[nodiscard]] std::map<std::string, std::string> files_of(const Prediction& prediction) const {
    auto files = box_files(prediction.name, prediction.file);
    std::erase_if(files, [&](const auto& file) { return !wants(file.first.c_str()); });
    return files;
  }

  [[nodiscard]] Json own_entry(const Prediction& prediction) const {
    Json objects = Json::array();
    for (const Object& object : prediction.objects) {
      const Rect& box = object.box;
      objects.push_back({{"class", object.label},
                         {"name", name_of(object)},
                         {"score", object.score},
                         {"box", {box.left, box.top, box.right, box.bottom}}});
      if (has_masks_) objects.back()["mask"] = encoded_mask(object, prediction.size);
      for (const auto& [at, score] : object.keypoints)
        objects.back()["keypoints"].push_back({at.x, at.y, score});
      for (const auto [x, y] : corners_of(object)) objects.back()["corners"].push_back({x, y});
    }
    return {{"image", as_utf8(prediction.file)},
            {"width", prediction.size.width},
            {"height", prediction.size.height},
            {"objects", objects},
            {"files", files_of(prediction)}};
  }

  // COCO's images are named after their ids.
  void add_coco_entries(const Prediction& prediction, Json& entries) const {
    const bool is_number = prediction.name.find_first_not_of("0123456789") == std::string::npos;
    const std::optional<std::int64_t> number =
        is_number ? whole_number_in(prediction.name) : std::nullopt;
    for (const Object& object : prediction.objects) {
      const Rect& box = object.box;
      entries.push_back({{"image_id", number ? Json(*number) : Json(as_utf8(prediction.name))},
                         {"file_name", as_utf8(fs::path(prediction.file).filename().string())},
                         {"category_id", ids_[object.label]},
                         {"bbox", {box.left, box.top, box.width(), box.height()}},
                         {"score", object.score}});
      Json& entry = entries.back();
      if (has_masks_) entry["segmentation"] = encoded_mask(object, prediction.size);
      for (const auto [x, y] : corners_of(object)) {
        for (const double value : {x, y}) entry["segmentation"][0].push_back(value);
      }
      for (const auto& [at, score] : object.keypoints) {
        for (const double value : {at.x, at.y, score}) entry["keypoints"].push_back(value);
      }
    }
  }

  void write_texts(const Prediction& prediction) const {
    std::string yolo;
    std::string xview;
    for (const Object& object : prediction.objects) {
      const Rect& box = object.box;
      const std::vector<double> numbers =
          yolo_numbers(object, prediction.size, has_masks_ && wants("yolo"));
      if (!numbers.empty())
        yolo +=
            fmt::format("{} {:.6f} {:.6f}\n", object.label, fmt::join(numbers, " "), object.score);
      xview += fmt::format("{:.0f} {:.0f} {:.0f} {:.0f} {} {:.6f}\n", box.left, box.top, box.right,
                           box.bottom, ids_[object.label], object.score);
    }
    if (wants("yolo")) out_.write(files_of(prediction).at("yolo"), yolo);
    if (wants("xview")) out_.write(files_of(prediction).at("xview"), xview);
  }

  Names classes_;
  Ints ids_;
  Names wanted_;
  PredictionFolder& out_;
  bool has_masks_;
};

void write_pictures(const Samples& images, const std::vector<Prediction>& predictions,
                    const BoxWriter& writer, Fleet& fleet, Progress& progress) {
  const auto draw = [&](std::int64_t index) {
    return writer.picture(shrunk(images, index, predictions[index].size), predictions[index]);
  };
  const auto write = [&](std::int64_t index, const std::string& bytes) {
    writer.write_picture(predictions[index], bytes);
  };
  make_and_write(images.size(), "drawing", draw, write, fleet, progress);
}

}  // namespace

std::string predict_boxes(const Head& head, const PredictRequest& request) {
  const SourceModel& source = request.source;
  const Settings& settings = request.settings;
  Fleet& fleet = request.fleet;
  const BoxWriter writer(head, request);
  const Thresholds thresholds = Thresholds::of(settings);
  const FixedModel model(source.model, fleet.threads());
  const Samples images = request.images();
  const PlainSlices slices{source.handler->views_of(images, settings), source.how,
                           settings.integer("train.slice")};
  std::vector<Prediction> predictions = predictions_for(request.files);
  fleet.once([&] { writer.prepare(predictions, request.files); });

  auto next = predictions.begin();
  std::vector<Sighting> of_image;
  const auto look = [&](const Slice& slice) {
    std::vector<double> numbers;
    for (const Sighting& sighting :
         sightings_in(head, model(slice.inputs), slice.scenes, thresholds))
      append_sighting(numbers, sighting);
    return numbers;
  };
  sweep_samples(slices, fleet, request.progress, "predicting", [&](const Batch<Slice>& batch) {
    for (const std::vector<double>& numbers : fleet.gather(batch, look)) {
      for (std::span<const double> rest = numbers; !rest.empty();) {
        const View view = of_image.emplace_back(take_sighting(rest)).view;
        if (!view.is_last()) continue;
        next->size = view.image;
        (next++)->objects = merge_sightings(std::exchange(of_image, {}), thresholds);
      }
    }
  });
  if (writer.wants("pictures"))
    write_pictures(images, predictions, writer, fleet, request.progress);
  return fleet.once([&] { return writer.write_lists(predictions, request); });
}

Illustrations illustrate_boxes(const Head& head, const IllustrateRequest& request) {
  constexpr double kShownConfidence = 0.25;
  Thresholds thresholds = Thresholds::of(request.settings);
  thresholds.confidence = std::max(thresholds.confidence, kShownConfidence);
  const Samples& samples = request.slices.samples;
  return request.draw_each([&](std::int64_t index, const Slice& slice, const Tensors& outputs) {
    const auto [view, objects] = sightings_in(head, outputs, slice.scenes, thresholds).front();
    Image image = IllustrateRequest::thumbnail(
        view.is_whole() ? samples.image(index) : samples.window(index, view.window));
    const Framing framing{Rect::of(view.window), Rect::of(image.size())};
    std::map<std::int64_t, std::int64_t> counts;
    for (const Object& object : objects | std::views::reverse) {
      ++counts[object.label];
      draw_object(image, object, framing, view.image, request.class_name(object.label));
    }
    Names found;
    for (const auto& [label, count] : counts)
      found.push_back(fmt::format("{} {}", count, request.class_name(label)));
    return std::vector<Picture>{
        {image, found.empty() ? "nothing found" : fmt::format("{}", fmt::join(found, ", "))}};
  });
}

}  // namespace bitflock
