// The commands that take single images through a codec.

#include "bitflock/run/coding.h"

#include <algorithm>
#include <cmath>

#include "bitflock/base/text.h"
#include "bitflock/data/npy.h"
#include "bitflock/data/raster.h"
#include "bitflock/data/webp.h"
#include "bitflock/data/white_level.h"
#include "bitflock/run/codec.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/predict_boxes.h"
#include "bitflock/run/predicted_files.h"
#include "bitflock/run/replacing.h"
#include "bitflock/run/report.h"

namespace bitflock {
namespace {

std::string as_png(const Image& image) {
  return encode_png(image.size(), image.channels, 8, image.pixels.data());
}

std::shared_ptr<const ImageSource> images_at(const Names& files, const Job& job, const Graph& graph,
                                             Fleet& fleet) {
  Settings settings = job.settings;
  fill_from_metadata(settings, graph);
  settle_white(FileList(files), settings, fleet.voice());
  return image_files(FileList(files), ReadingOptions::of(settings));
}

Model codec_of(const Job& job, Fleet& fleet) {
  Settings settings = job.settings;
  Model model{load_model(model_source(job), fleet).graph, runtime_for(settings, fleet)};
  require_trained(model.graph, job);
  if (!is_codec(model.graph))
    throw InputError(
        "model '{}' is no image codec; make one with 'bitflock train zoo:mbt2018-mean'", job.model);
  return model;
}

void write_output(const Job& job, std::string_view bytes) {
  make_output_folder(fs::absolute(job.out).parent_path());
  write_file(job.out, bytes);
}

template <class Work>
auto naming(std::string_view verb, const std::string& file, Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("cannot {} '{}': {}", verb, file, error.what());
  }
}

}  // namespace

Image picture_of_bits(const Image& image, const at::Tensor& bits) {
  Image picture = to_rgb(to_gray(image));
  const auto costs = bits.accessor<double, 2>();
  const double most = std::max(bits.max().item<double>(), 1e-9);
  for (std::int64_t row = 0; row < image.height; ++row) {
    for (std::int64_t column = 0; column < image.width; ++column) {
      const double share = costs[row / kLatentStride][column / kLatentStride] / most;
      const std::array tint = {std::min(1.0, 2 * share), std::max(0.0, 2 * share - 1),
                               std::max(0.0, 0.6 - share)};
      std::uint8_t* pixel = picture.at(row, column);
      for (std::size_t c = 0; c < tint.size(); ++c)
        pixel[c] = static_cast<std::uint8_t>(0.35 * pixel[c] + 0.65 * 255 * tint[c]);
    }
  }
  return picture;
}

std::string run_encode(const Job& job, Fleet& fleet, Progress& /*progress*/) {
  fleet.once([&] { require_free_file(job); });
  const Model model = codec_of(job, fleet);
  return fleet.once([&] {
    const Image image = images_at(job.inputs, job, model.graph, fleet)->load(0);
    const ImageCoder coder(model, fleet.lanes());
    const std::string file = naming("encode", job.inputs.front(),
                                    [&] { return coder.encode(image, fleet.lanes()).file; });
    write_output(job, file);
    return fmt::format(
        "wrote {}: {} bytes, {:.4f} bpp\n", job.out, file.size(),
        8 * static_cast<double>(file.size()) / static_cast<double>(image.height * image.width));
  });
}

std::string run_decode(const Job& job, Fleet& fleet, Progress& /*progress*/) {
  constexpr int kQuality = 95;
  const std::string& source = job.inputs.front();
  const std::string ending = lower_case(fs::path(job.out).extension().string());
  if (std::ranges::count(Names{".png", ".jpg", ".jpeg", ".webp", ".npy"}, ending) == 0)
    throw InputError("--out '{}' must end in .png, .jpg or .webp, or in .npy for the latents",
                     job.out);
  const std::string bytes = fleet.once([&] {
    require_free_file(job);
    return read_file(source, "coded image");
  });
  const Container container = naming("decode", source, [&] { return Container::parse(bytes); });
  const Model model = codec_of(job, fleet);
  return fleet.once([&] {
    const ImageCoder coder(model, fleet.lanes());
    const at::Tensor latents = naming("decode", source, [&] { return coder.decode(container); });
    if (ending == ".npy") {
      write_output(job, serialize_npy(latents));
    } else if (const Image image = coder.draw(latents, container.size, fleet.lanes());
               ending == ".png") {
      write_output(job, as_png(image));
    } else {
      write_output(job,
                   ending == ".webp" ? encode_webp(image, kQuality) : encode_jpeg(image, kQuality));
    }
    return fmt::format("wrote {}: {} x {} pixels\n", job.out, container.size.width,
                       container.size.height);
  });
}

std::string predict_codec(const Job& job, const Model& model, const Names& files,
                          PredictionFolder& out, Fleet& fleet, Progress& progress) {
  const Names stems = distinct_stems(files);
  fleet.once([&] {
    require_no_input_in(out.path() / "pictures", files);
    Names names = {kPredictionsFile};
    for (const std::string& stem : stems) {
      for (const auto& [kind, name] : codec_files(stem)) names.push_back(name);
    }
    out.claim(names, files);
  });
  const auto images = images_at(files, job, model.graph, fleet);
  const ImageCoder coder(model, fleet.lanes());
  const auto make = [&](std::int64_t index) {
    Lanes own(1);
    const Image image = images->load(index);
    const ImageCoder::Encoded encoded =
        naming("encode", files[index], [&] { return coder.encode(image, own); });
    const Image decoded = coder.draw(encoded.rounded, image.size(), own);
    std::string packed;
    Json::to_msgpack(
        Json::array({to_json(score_image(image, decoded, encoded.file.size())), as_png(decoded),
                     as_png(picture_of_bits(image, coder.expected_bits(encoded)))}),
        packed);
    return packed;
  };
  Json predictions = Json::array();
  std::string lines;
  const auto write = [&](std::int64_t index, const std::string& packed) {
    const Json made = Json::from_msgpack(packed);
    const auto names = codec_files(stems[index]);
    out.write(names.at("picture"), made[1].get<std::string>());
    out.write(names.at("bits"), made[2].get<std::string>());
    predictions.emplace_back(Json{{"image", as_utf8(files[index])}, {"files", names}})
        .update(made[0]);
    lines += fmt::format("{}: {:.4f} bpp, {:.2f} dB\n", files[index], made[0]["bpp"].get<double>(),
                         made[0]["psnr"].get<double>());
  };
  make_and_write(std::ssize(files), "predicting", make, write, fleet, progress);
  return fleet.once([&] {
    out.write(kPredictionsFile, json_text({{"format", 1}, {"predictions", predictions}}));
    return fmt::format("{}wrote {}\n", lines, (out.path() / kPredictionsFile).string());
  });
}

}  // namespace bitflock
