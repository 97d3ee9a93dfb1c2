#include "bitflock/report/compare_codecs.h"

#include "bitflock/base/text.h"
#include "bitflock/codec/curves.h"
#include "bitflock/codec/image_coder.h"
#include "bitflock/report/charts.h"
#include "bitflock/report/page.h"
#include "bitflock/run/recipe.h"
#include "bitflock/run/run_folder.h"
#include "bitflock/tasks/codec/classic_codecs.h"
#include "bitflock/tasks/codec/codec.h"

namespace bitflock {
namespace {

constexpr std::int64_t kLongestPictureSide = 480;

struct Curve {
  std::string name;
  std::vector<Metrics> points;
  bool is_reference = true;

  /// MS-SSIM is given in dB too.
  [[nodiscard]] std::vector<RatePoint> by(const std::string& quality) const {
    std::vector<RatePoint> found;
    for (const Metrics& point : points) {
      const std::map<std::string, double> values(point.begin(), point.end());
      if (!values.contains(quality)) continue;
      const double value = values.at(quality);
      found.push_back({values.at("bpp"),
                       quality == "psnr" ? value : -10 * std::log10(std::max(1 - value, 1e-10))});
    }
    std::ranges::sort(found, {}, &RatePoint::bpp);
    return found;
  }
};

bool names_curve(const std::string& path) {
  return lower_case(fs::path(path).extension().string()) == ".json";
}

Curve published_curve(const std::string& path, Fleet& fleet) {
  const std::string text = decode_text(fleet.once([&] { return read_file(path, "curve"); }));
  try {
    const Json file = Json::parse(text);
    const Json& results = file.at("results");
    Curve curve{file.value("name", fs::path(path).stem().string()) + " (published)"};
    const auto rates = results.at("bpp").get<std::vector<double>>();
    for (std::size_t i = 0; i < rates.size(); ++i) {
      if (rates[i] <= 0 || rates[i] > 1e6)
        throw InputError("curve '{}' has a bpp of {}", path, rates[i]);
      Metrics& point = curve.points.emplace_back(Metrics{{"bpp", rates[i]}});
      point.emplace_back("psnr",
                         results.at(results.contains("psnr-rgb") ? "psnr-rgb" : "psnr").at(i));
      for (const char* key : {"ms-ssim", "ms-ssim-rgb"}) {
        if (results.contains(key)) point.emplace_back("ms_ssim", results.at(key).at(i));
      }
    }
    return curve;
  } catch (const Json::exception&) {
    throw InputError(
        "'{}' is no curve in CompressAI's form, with lists of bpp and psnr-rgb under results",
        path);
  }
}

Curve classic_curve(bool webp, const Samples& samples, Fleet& fleet, Progress& progress) {
  Curve curve{webp ? "WebP" : "JPEG"};
  const auto score = [&](const Image& image) {
    Metrics all;
    for (const int quality : kClassicQualities) {
      const auto [decoded, bytes] = through_classic_codec(image, webp, quality);
      for (const auto& [name, value] : score_image(image, decoded, bytes))
        all.emplace_back(fmt::format("{:02}{}", quality, name), value);
    }
    return all;
  };
  std::map<std::string, Metrics> by_quality;
  for (const auto& [name, value] :
       mean_over_images(samples, score, "scoring " + curve.name, fleet, progress))
    by_quality[name.substr(0, 2)].emplace_back(name.substr(2), value);
  for (const auto& [quality, metrics] : by_quality) curve.points.push_back(metrics);
  return curve;
}

// The job that scores a run's model, on the run's own images unless the command names others.
Job job_for(const std::string& input, const Job& command, Fleet& fleet) {
  Job job{.command = "eval",
          .model = input,
          .data = command.data,
          .role = {.scores = true},
          .given = command.given};
  const fs::path path = fs::path(input) / RunFolder::kRecipe;
  const std::string text =
      fleet.once([&] { return fs::is_directory(input) ? Recipe::read(path) : ""; });
  if (!text.empty()) job.model = fs::path(input) / RunFolder::kModel;
  if (!job.data.empty()) return job;
  if (text.empty()) throw InputError("report needs --data to score '{}' on", input);
  const Recipe recipe = Recipe::parse(text, path, {});
  job.data = recipe.data;
  for (const char* key : {"data.val", "data.on_error", "eval.split", "eval.images"})
    job.given.try_emplace(key, recipe.stages.back().settings.find(key));
  job.settings = Settings(job.given);
  return job;
}

std::string pictures_of(const std::string& name, const Model& model, Image image, Fleet& fleet) {
  image = middle_of(image, kLongestPictureSide);
  const ImageCoder coder(model, fleet.threads());
  const ImageCoder::Encoded encoded = coder.encode(image, fleet.threads());
  const Image decoded = coder.draw(encoded.rounded, image.size(), fleet.threads());
  const Metrics metrics = score_image(image, decoded, encoded.file.size());
  return html_picture(stored_picture(
             decoded,
             fmt::format("{}: {:.3f} bpp, {:.2f} dB", name, metrics[0].second, metrics[1].second),
             true)) +
         html_picture(stored_picture(picture_of_bits(image, coder.expected_bits(encoded)),
                                     "Where its bits go, from blue for none to yellow for the most",
                                     true));
}

std::string chart_of(const std::vector<Curve>& curves, const std::string& quality,
                     std::string_view label) {
  std::vector<Series> series;
  for (const Curve& curve : curves) {
    series.push_back({curve.name, {}, curve.is_reference});
    for (const RatePoint& point : curve.by(quality))
      series.back().points.emplace_back(point.bpp, point.decibels);
  }
  return line_chart(series, "bits per pixel", label);
}

std::vector<Names> bd_rates(const std::vector<Curve>& curves) {
  std::vector<Names> rows = {{"BD-rate of", "against", "by PSNR", "by MS-SSIM"}};
  for (const Curve& curve : curves) {
    for (const Curve& anchor : curves) {
      if (&curve == &anchor || (curve.is_reference && anchor.name != "JPEG")) continue;
      Names& row = rows.emplace_back(Names{curve.name, anchor.name});
      for (const char* quality : {"psnr", "ms_ssim"}) {
        const std::optional<double> change = bd_rate(curve.by(quality), anchor.by(quality));
        row.push_back(change ? fmt::format("{:+.2f}%", *change) : "-");
      }
    }
  }
  return rows;
}

Names row_of(const std::string& name, const Metrics& metrics) {
  Names row = {name};
  for (const char* key : {"bpp", "psnr", "ms_ssim", "encode_seconds", "decode_seconds"}) {
    const auto found = std::ranges::find(metrics, key, &Metrics::value_type::first);
    row.push_back(found == metrics.end() ? "-" : fmt::format("{:.4g}", found->second));
  }
  return row;
}

}  // namespace

CodecComparison compare_codecs(const Job& job, Fleet& fleet, Progress& progress) {
  Inputs inputs(fleet);
  std::vector<Curve> published;
  std::vector<std::pair<std::string, Workspace>> codecs;
  Job shared = job;
  Progress silence;
  for (const std::string& input : job.inputs) {
    if (names_curve(input)) {
      published.push_back(published_curve(input, fleet));
      continue;
    }
    shared = job_for(input, shared, fleet);
    if (!is_codec(inputs.model("model", shared.model).graph))
      throw InputError("'{}' is no codec; give only codecs and curves, or only run folders",
                       shared.model);
    codecs.emplace_back(input, Workspace::open(shared, inputs, silence));
  }
  if (codecs.empty()) throw InputError("report needs at least one codec or its run folder");
  codecs.front().second.require_images_to_score();
  const Samples& samples = codecs.front().second.data.scoring;

  std::vector<Curve> curves;
  std::vector<Names> runs = {{"codec", "bpp", "PSNR (dB)", "MS-SSIM", "encode (s)", "decode (s)"}};
  std::string pictures;
  for (const auto& codec : codecs) {
    const Model& model = codec.second.source.model;
    const std::string name = fmt::format("{} for {}", model.graph.metadata.at(kCodecKey),
                                         codec.second.job.settings.text("codec.metric"));
    if (std::ranges::count(curves, name, &Curve::name) == 0) curves.push_back({name, {}, false});
    const Metrics metrics = score_codec(
        {model, {}, *codec.second.task, codec.second.slices(samples), fleet, progress, true});
    std::ranges::find(curves, name, &Curve::name)->points.push_back(metrics);
    runs.push_back(row_of(codec.first, metrics));
    fleet.once([&] { pictures += pictures_of(codec.first, model, samples.image(0), fleet); });
  }
  for (const bool webp : {false, true})
    curves.push_back(classic_curve(webp, samples, fleet, progress));
  curves.insert(curves.end(), published.begin(), published.end());
  const std::vector<Names> rates = bd_rates(curves);
  const std::string about = fmt::format(
      "Means over {} images, from real files. A published curve compares only if it is of the same "
      "images.",
      samples.size());
  return {html_section("Rate and distortion", about,
                       chart_of(curves, "psnr", "PSNR (dB)") +
                           chart_of(curves, "ms_ssim", "MS-SSIM (dB)") + html_table(runs) +
                           html_table(rates)) +
              html_section("The first image", "", pictures),
          text_table(runs) + text_table(rates)};
}

}  // namespace bitflock
