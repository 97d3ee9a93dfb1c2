#include <fmt/ranges.h>

#include <ranges>

#include "bitflock/codec/quality.h"
#include "bitflock/data/drawing.h"
#include "bitflock/passes/passes.h"
#include "bitflock/run/coding.h"
#include "bitflock/run/predict_maps.h"
#include "bitflock/run/report/classic_codecs.h"
#include "bitflock/run/report/findings.h"
#include "bitflock/run/report/page.h"
#include "bitflock/tasks/detect/suppression.h"

namespace bitflock {
namespace {

constexpr std::int64_t kSide = 232;  // four fit the page

Image thumbnail(const Image& image, std::int64_t side) {
  const std::int64_t longest = image.size().longest();
  const auto scaled = [&](std::int64_t own) {
    return std::max<std::int64_t>(1, own * side / longest);
  };
  return to_rgb(resize(image, {scaled(image.height), scaled(image.width)}));
}

std::string class_name(const Subject& subject, std::int64_t label) {
  return label < std::ssize(subject.classes) ? subject.classes[label] : std::to_string(label);
}

Json classified(const Workspace& work, const Graph& graph, const Tensors& outputs,
                const Samples& samples, std::int64_t index) {
  const Json seen = Json::parse(work.task->describe(graph, outputs).front());
  std::string caption = class_name(work.subject, seen["class"]);
  if (seen["probability"].is_number())
    caption += fmt::format(" {:.0f}%", 100 * seen["probability"].get<double>());
  if (samples.has_classes())
    caption += seen["class"] == samples.label(index)
                   ? "\n\u2713"
                   : "\n\u2717 " + class_name(work.subject, samples.label(index));
  const Image image = samples.image(index);
  const bool is_tiny = image.size().longest() < kSide / 2;
  return stored_picture(is_tiny ? to_rgb(image) : thumbnail(image, kSide / 2 - 6), caption,
                        is_tiny);
}

Json detected(const Workspace& work, const Head& head, const Tensors& outputs, const Slice& slice,
              const Samples& samples, std::int64_t index) {
  constexpr double kShownConfidence = 0.25;
  Thresholds thresholds = Thresholds::of(work.job.settings);
  thresholds.confidence = std::max(thresholds.confidence, kShownConfidence);
  const Sighting sighting = sightings_in(head, outputs, slice.scenes, thresholds).front();
  const View& view = sighting.view;
  Image image =
      thumbnail(view.is_whole() ? samples.image(index) : samples.window(index, view.window), kSide);
  const Framing framing{Rect::of(view.window), Rect::of(image.size())};
  std::map<std::int64_t, std::int64_t> counts;
  for (const Object& object : sighting.objects | std::views::reverse) {
    ++counts[object.label];
    draw_box(image, framing.to_input(object.box), colour_of_class(object.label),
             class_name(work.subject, object.label));
  }
  Names found;
  for (const auto& [label, count] : counts)
    found.push_back(fmt::format("{} {}", count, class_name(work.subject, label)));
  return stored_picture(
      image, found.empty() ? "nothing found" : fmt::format("{}", fmt::join(found, ", ")), false);
}

Json of_one_image(const Workspace& work, const Model& model, const FixedModel& network,
                  const PlainSlices& slices, std::int64_t index) {
  const Subject& subject = work.subject;
  const Slice slice = slices.load(index);
  const Tensors outputs = network(slice.to(model.runtime.device).inputs);
  if (subject.head)
    return Json::array({detected(work, *subject.head, outputs, slice, slices.samples, index)});
  if (subject.maps.empty())
    return Json::array({classified(work, model.graph, outputs, slices.samples, index)});
  const Image image = thumbnail(slices.samples.image(index), kSide);
  Json pictures = Json::array();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const DenseHead& head = subject.maps[i];
    const at::Tensor result =
        head.result(head.maps(outputs[i])[0], slice.scenes[0].framing, image.size());
    pictures.push_back(stored_picture(
        picture_of_map(head, result, image, subject.how.channels == "bgr"), head.name, false));
  }
  return pictures;
}

Json coded_samples(const Model& model, const Samples& samples, Lanes& lanes) {
  constexpr std::int64_t kCodedSide = 256;
  constexpr std::int64_t kShown = 2;  // they are lossless, and so large
  const ImageCoder coder(model, lanes);
  const Names names = {model.graph.metadata.at(kCodecKey), "JPEG", "WebP"};
  std::vector<std::vector<std::pair<double, double>>> curves(names.size());
  Json pictures = Json::array();
  for (std::int64_t index = 0; index < samples.size(); ++index) {
    const Image image = to_rgb(middle_of(samples.image(index), kCodedSide));
    const auto add = [&](std::size_t curve, std::size_t point, const Image& decoded,
                         std::size_t bytes) {
      const std::pair own(
          8 * static_cast<double>(bytes) / static_cast<double>(image.height * image.width),
          psnr(tensor_of(decoded), tensor_of(image)));
      curves[curve].resize(std::max(curves[curve].size(), point + 1));
      curves[curve][point].first += own.first / static_cast<double>(samples.size());
      curves[curve][point].second += own.second / static_cast<double>(samples.size());
      return own;
    };
    for (std::size_t point = 0; point < kClassicQualities.size(); ++point) {
      for (const bool webp : {false, true}) {
        const auto [decoded, bytes] =
            through_classic_codec(image, webp, kClassicQualities.at(point));
        add(webp ? 2 : 1, point, decoded, bytes);
      }
    }
    const ImageCoder::Encoded encoded = coder.encode(image, lanes);
    const Image decoded = coder.draw(encoded.rounded, image.size(), lanes);
    const auto [bpp, decibels] = add(0, 0, decoded, encoded.file.size());
    if (index >= kShown) continue;
    pictures.push_back(stored_picture(image, "original", true));
    pictures.push_back(
        stored_picture(decoded, fmt::format("{:.3f} bpp, {:.2f} dB", bpp, decibels), true));
    pictures.push_back(stored_picture(picture_of_bits(image, coder.expected_bits(encoded)),
                                      "where its bits go, from blue to yellow", false));
  }
  Json found = {{"samples", pictures}};
  for (std::size_t i = 0; i < names.size(); ++i)
    found["curves"].push_back({{"name", names[i]}, {"points", curves[i]}});
  return found;
}

}  // namespace

Json show_samples(const Workspace& work, const Model& model, const PlainSlices& slices,
                  Lanes& lanes) {
  if (is_codec(model.graph)) return coded_samples(model, slices.samples, lanes);
  if (work.job.settings.text("task") == "distill") return Json::object();
  const FixedModel network({fold_batch_norm(model.graph), model.runtime}, lanes);
  std::vector<Json> each(slices.count());
  lanes.for_each(slices.count(), [&](std::int64_t index) {
    each[index] = of_one_image(work, model, network, slices, index);
  });
  Json pictures = Json::array();
  for (const Json& own : each) pictures.insert(pictures.end(), own.begin(), own.end());
  return {{"samples", pictures}};
}

}  // namespace bitflock
