#include <ATen/TensorOperators.h>

#include "bitflock/base/text.h"
#include "bitflock/data/drawing.h"
#include "bitflock/data/each_image.h"
#include "bitflock/data/maps/map_source.h"
#include "bitflock/tasks/dense/dense.h"

namespace bitflock {
namespace {

std::string png_of(const at::Tensor& values, int bits) {
  const at::Tensor levels =
      values.permute({1, 2, 0}).round().clamp(0, (1 << bits) - 1).to(at::kInt);
  const at::Tensor stored = levels.to(bits == 8 ? at::kByte : at::kShort).contiguous();
  return encode_png({values.size(1), values.size(2)}, values.size(0), bits,
                    static_cast<const std::uint8_t*>(stored.const_data_ptr()));
}

// Classes have their colours, and depth goes from red for near to blue for far.
Image overlay(const DenseHead& head, const at::Tensor& result, Image image) {
  constexpr int kShades = 256;
  std::vector<Colour> colours;
  at::Tensor shades = result;
  if (has_classes(head.kind)) {
    for (std::int64_t label = 0; label < head.class_count(); ++label)
      colours.push_back(colour_of_class(label));
  } else {
    const at::Tensor levels = result.log1p();
    shades = (levels - levels.min()) / (levels.max() - levels.min() + 1e-6) * (kShades - 1);
    for (int far = 0; far < kShades; ++far) {
      colours.push_back({static_cast<std::uint8_t>(255 - far),
                         static_cast<std::uint8_t>(2 * std::min(far, 255 - far)),
                         static_cast<std::uint8_t>(far)});
    }
  }
  const bool has_background = has_classes(head.kind) && head.class_count() == 2;
  std::uint8_t* pixel = image.pixels.data();
  shades = shades.contiguous();
  for (const float shade : elements<float>(shades)) {
    for (const std::uint8_t level : colours[static_cast<std::size_t>(shade)]) {
      if (shade > 0 || !has_background)
        *pixel = static_cast<std::uint8_t>((2 * *pixel + 3 * level) / 5);
      ++pixel;
    }
  }
  return image;
}

// In the order of `folders_of`.
Names files_of(const DenseHead& head, const at::Tensor& map, const Scene& scene, const Image& image,
               const Settings& settings) {
  if (head.kind == MapKind::image) {
    const Size size = {
        std::max<std::int64_t>(1, image.height * head.size.height / head.input.height),
        std::max<std::int64_t>(1, image.width * head.size.width / head.input.width)};
    const at::Tensor pixels = head.result(map, scene.framing, size) * 255;
    return {png_of(settings.text("data.channels") == "bgr" ? pixels.flip(0) : pixels, 8)};
  }
  const at::Tensor result = head.result(map, scene.framing, image.size());
  return {head.kind == MapKind::depth ? png_of(result * settings.real("data.depth_scale"), 16)
                                      : png_of(result, head.class_count() > 256 ? 16 : 8),
          encode_jpeg(overlay(head, result, image))};
}

Names folders_of(const DenseHead& head) {
  return head.kind == MapKind::image ? Names{head.name} : Names{head.name, head.name + "_overlay"};
}

Samples samples_of(const Names& files, const SourceModel& source, const Settings& settings) {
  auto maps = std::make_shared<MapSource>();
  if (source.how.frames > 1) {
    Names before = {files.front()};
    before.insert(before.end(), files.begin(), files.end() - 1);
    maps->previous = image_files(FileList(before), ReadingOptions::of(settings));
  }
  return Samples::mapped(image_files(FileList(files), ReadingOptions::of(settings)), maps);
}

}  // namespace

std::string predict_maps(const std::vector<DenseHead>& heads, const PredictRequest& request) {
  const SourceModel& source = request.source;
  const Settings& settings = request.settings;
  const Names& files = request.files;
  PredictionFolder& out = request.out;
  Fleet& fleet = request.fleet;
  const FixedModel model(source.model, fleet.threads());
  const PlainSlices slices{samples_of(files, source, settings), source.how, 1};
  const Names stems = distinct_stems(files);
  Names folders;
  Names endings;
  for (const DenseHead& head : heads) {
    for (const std::string& folder : folders_of(head)) {
      folders.push_back(folder);
      endings.emplace_back(folder == head.name ? ".png" : ".jpg");
    }
  }
  const auto name_of = [&](std::size_t folder, const std::string& stem) {
    return fmt::format("{}/{}{}", folders[folder], stem, endings[folder]);
  };
  fleet.once([&] {
    Names names = {kPredictionsFile};
    for (std::size_t i = 0; i < folders.size(); ++i) {
      require_no_input_in(out.path() / folders[i], files);
      for (const std::string& stem : stems) names.push_back(name_of(i, stem));
    }
    out.claim(names, files);
  });

  const auto make = [&](std::int64_t index) {
    const Slice slice = slices.load(index);
    const Tensors outputs = model({to_device(slice.inputs[0], fleet.device())});
    const Image image = to_rgb(slices.samples.image(index));
    Json all = Json::array();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const DenseHead& head = heads[i];
      for (std::string& bytes :
           files_of(head, head.maps(outputs[i])[0], slice.scenes[0], image, settings))
        all.push_back(std::move(bytes));
    }
    return as_msgpack(all);
  };
  Json predictions = Json::array();
  const auto write = [&](std::int64_t index, const std::string& packed) {
    Json& entry = predictions.emplace_back(Json{{"image", as_utf8(files[index])}});
    const auto contents = Json::from_msgpack(packed).get<Names>();
    for (std::size_t i = 0; i < folders.size(); ++i) {
      out.write(name_of(i, stems[index]), contents[i]);
      entry["files"][folders[i]] = as_utf8(name_of(i, stems[index]));
    }
  };
  make_and_write(std::ssize(files), "predicting", make, write, fleet, request.progress);
  return fleet.once([&] {
    std::string lines = request.write_list(predictions, {{"classes", source.classes}});
    for (const std::string& folder : folders)
      lines += fmt::format("wrote {}/\n", (out.path() / folder).string());
    return lines;
  });
}

Illustrations illustrate_maps(const std::vector<DenseHead>& heads,
                              const IllustrateRequest& request) {
  return request.draw_each([&](std::int64_t index, const Slice& slice, const Tensors& outputs) {
    const Image image = IllustrateRequest::thumbnail(request.slices.samples.image(index));
    std::vector<Picture> pictures;
    for (const DenseHead& head : heads) {
      at::Tensor result = head.result(head.maps(outputs[pictures.size()])[0],
                                      slice.scenes[0].framing, image.size());
      if (head.kind == MapKind::image && request.source.how.channels == "bgr")
        result = result.flip(0);
      pictures.push_back({head.kind == MapKind::image
                              ? to_rgb(decode_image(png_of(result * 255, 8), head.name))
                              : overlay(head, result, image),
                          head.name});
    }
    return pictures;
  });
}

}  // namespace bitflock
