#include "bitflock/base/text.h"
#include "bitflock/codec/image_coder.h"
#include "bitflock/codec/quality.h"
#include "bitflock/data/each_image.h"
#include "bitflock/tasks/codec/classic_codecs.h"
#include "bitflock/tasks/codec/codec.h"
#include "bitflock/tasks/prediction_record.h"
#include "bitflock/train/metrics.h"

namespace bitflock {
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

std::string predict_codec(const PredictRequest& request) {
  const Names& files = request.files;
  PredictionFolder& out = request.out;
  Fleet& fleet = request.fleet;
  const Names stems = distinct_stems(files);
  fleet.once([&] {
    require_no_input_in(out.path() / "pictures", files);
    Names names = {kPredictionsFile};
    for (const std::string& stem : stems) {
      for (const auto& [kind, name] : codec_files(stem)) names.push_back(name);
    }
    out.claim(names, files);
  });
  const Samples images = request.images();
  const ImageCoder coder(request.source.model, fleet.threads());
  const auto make = [&](std::int64_t index) {
    ThreadPool own(1);
    const Image image = images.image(index);
    const ImageCoder::Encoded encoded =
        naming("encode", files[index], [&] { return coder.encode(image, own); });
    const Image decoded = coder.draw(encoded.rounded, image.size(), own);
    return as_msgpack(
        Json::array({to_json(score_image(image, decoded, encoded.file.size())), encode_png(decoded),
                     encode_png(picture_of_bits(image, coder.expected_bits(encoded)))}));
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
  make_and_write(std::ssize(files), "predicting", make, write, fleet, request.progress);
  return fleet.once([&] { return lines + request.write_list(predictions); });
}

Illustrations illustrate_codec(const IllustrateRequest& request) {
  constexpr std::int64_t kCodedSide = 256;
  constexpr std::int64_t kShown = 2;  // they are lossless, and so large
  const Samples& samples = request.slices.samples;
  ThreadPool& threads = request.threads;
  const ImageCoder coder(request.model, threads);
  const Names names = {request.model.graph.metadata.at(kCodecKey), "JPEG", "WebP"};
  std::vector<std::vector<std::pair<double, double>>> curves(names.size());
  Illustrations shown;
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
    const ImageCoder::Encoded encoded = coder.encode(image, threads);
    const Image decoded = coder.draw(encoded.rounded, image.size(), threads);
    const auto [bpp, decibels] = add(0, 0, decoded, encoded.file.size());
    if (index >= kShown) continue;
    shown.pictures.push_back({image, "original", true});
    shown.pictures.push_back({decoded, fmt::format("{:.3f} bpp, {:.2f} dB", bpp, decibels), true});
    shown.pictures.push_back({picture_of_bits(image, coder.expected_bits(encoded)),
                              "where its bits go, from blue to yellow"});
  }

  for (std::size_t i = 0; i < names.size(); ++i)
    shown.curves.push_back({{"name", names[i]}, {"points", curves[i]}});
  return shown;
}

}  // namespace bitflock
