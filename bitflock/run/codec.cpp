#include "bitflock/run/codec.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "bitflock/codec/image_coder.h"
#include "bitflock/codec/quality.h"
#include "bitflock/run/predicted_files.h"
#include "bitflock/run/report.h"
#include "bitflock/run/zoo_models.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/zoo/codecs.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

// CompressAI's, by quality.
constexpr std::array kSquaredErrorLambdas = {"0.0018", "0.0035", "0.0067", "0.013",
                                             "0.025",  "0.0483", "0.0932", "0.18"};
constexpr std::array kSsimLambdas = {"2.4",   "4.58", "8.73",   "16.64",
                                     "31.73", "60.5", "115.37", "220"};

bool by_ssim(const Settings& settings) { return settings.text("codec.metric") == "ms-ssim"; }

void fill_loss(Settings& settings, const Graph& graph) {
  Settings stored;
  fill_from_metadata(stored, graph);
  stored.fill("codec.metric", "mse");
  settings.fill("codec.metric", stored.text("codec.metric"));
  if (!settings.has("codec.quality") && stored.has("codec.lambda") &&
      by_ssim(stored) == by_ssim(settings))
    settings.fill("codec.lambda", stored.spelled("codec.lambda"));
  settings.fill("codec.quality", "3");
  settings.fill("codec.lambda", (by_ssim(settings) ? kSsimLambdas : kSquaredErrorLambdas)
                                    .at(settings.integer("codec.quality") - 1));
}

ModelFile build_for(Job& job) {
  Settings& settings = job.settings;
  const auto kind = static_cast<CodecKind>(
      std::ranges::find(kCodecNames, job.model.substr(kZooPrefix.size())) - kCodecNames.begin());
  const CodecWidths usual = usual_widths(kind, settings.integer("codec.quality"));
  settings.fill("codec.widths", fmt::format("[{},{}]", usual.inner, usual.latents));
  const Ints widths = settings.list<std::int64_t>("codec.widths");
  if (widths.size() != 2)
    throw InputError("setting codec.widths must be [N,M], not {}",
                     settings.spelled("codec.widths"));
  const Graph graph = build_codec(kind, {widths[0], widths[1]}, initial_key(job));
  return {graph, std::ssize(serialize_onnx(graph))};
}

void fix(Settings& settings, const char* key, const char* value) {
  settings.fill(key, value);
  if (settings.value(key) != Settings::parse(key, value))
    throw InputError("a codec takes {}={}, not {}", key, value, settings.spelled(key));
}

Preprocessing crops_for(CodecKind kind, at::Device device, Settings& settings) {
  for (const auto& [key, value] : {std::pair{"task", "codec"},
                                   {"data.channels", "rgb"},
                                   {"data.mean", "0"},
                                   {"data.std", "1"},
                                   {"data.resize", "none"},
                                   {"data.crop_ratio", "1"},
                                   {"train.head", "keep"},
                                   {"train.batch_norm", "keep"},
                                   {"train.distill", "0"}})
    fix(settings, key, value);
  if (settings.has("train.teacher"))
    throw InputError("a codec learns from its images, and takes no train.teacher");
  settings.fill("data.size", "256");
  Preprocessing how = Preprocessing::of(settings);
  if (how.height % side_multiple(kind) != 0 || how.width % side_multiple(kind) != 0)
    throw InputError("data.size={} does not fit this codec, whose crops' sides are multiples of {}",
                     settings.spelled("data.size"), side_multiple(kind));
  if (by_ssim(settings) && std::min(how.height, how.width) < kLeastSsimSide)
    throw InputError("codec.metric=ms-ssim needs a data.size of at least {}", kLeastSsimSide);
  settings.fill("train.batch", "16");
  constexpr std::int64_t kSlicePixels = 1 << 16;
  const std::int64_t quarter = (settings.integer("train.batch") + 3) / 4;
  settings.fill(
      "train.slice",
      std::to_string(device.is_cpu() ? std::clamp<std::int64_t>(
                                           kSlicePixels / how.height / how.width, 1, quarter)
                                     : quarter));
  return how;
}

}  // namespace

bool names_zoo_codec(const std::string& model) {
  return model.starts_with(kZooPrefix) &&
         Architecture::named(model.substr(kZooPrefix.size())).task == "codec";
}

Workspace open_codec(Job job, ModelFile file, bool trains, Inputs& inputs, Progress& progress) {
  if (job.command != "train" && job.command != "eval" && job.command != "inspect")
    throw InputError("{} does not take a codec, whose coding is in integers already", job.command);
  Fleet& fleet = inputs.fleet();
  Settings& settings = job.settings;
  fill_loss(settings, is_codec(file.graph) ? file.graph : Graph{.inputs = {{}}});
  if (!is_codec(file.graph)) file = build_for(job);
  Settings stored;
  fill_from_metadata(stored, file.graph);
  if (stored.has("data.white")) settings.fill("data.white", stored.spelled("data.white"));
  settings.fill("quant.target", stored.text("quant.target"));

  Workspace work;
  work.size_bytes = file.size_bytes;
  work.subject.how = crops_for(codec_kind(file.graph), fleet.device(), settings);
  work.subject.model = {std::move(file.graph), runtime_for(settings, fleet)};
  const Listing listing = list_job_data(job, {}, inputs);
  if (listing.arrays) throw InputError("a codec takes images, but '{}' holds arrays", job.data);
  settle_job_data(job, {}, inputs, progress);
  work.data =
      choose_samples(dataset_for(work.subject, listing, job, progress), job, trains, progress);
  work.task = codec_task(settings.real("codec.lambda"), by_ssim(settings));
  progress.note(fmt::format("codec: {}; {}", work.subject.model.graph.metadata.at(kCodecKey),
                            fleet.describe()));
  work.job = std::move(job);
  return work;
}

Metrics score_image(const Image& original, const Image& decoded, std::size_t bytes) {
  const at::Tensor before = tensor_of(original);
  const at::Tensor after = tensor_of(decoded);
  Metrics metrics = {{"bpp", 8 * static_cast<double>(bytes) /
                                 static_cast<double>(original.height * original.width)},
                     {"psnr", psnr(after, before)}};
  if (std::min(original.height, original.width) >= kLeastSsimSide)
    metrics.emplace_back("ms_ssim", ms_ssim(after, before).item<double>());
  return metrics;
}

Metrics mean_over_images(const Samples& samples, const std::function<Metrics(const Image&)>& score,
                         std::string_view activity, Fleet& fleet, Progress& progress) {
  Metrics sums;
  std::map<std::string, double> counts;
  const auto add = [&](std::int64_t, const std::string& packed) {
    for (const auto& [name, value] : Json::parse(packed).get<Metrics>()) {
      if (counts[name]++ == 0) sums.emplace_back(name, 0);
      std::ranges::find(sums, name, &Metrics::value_type::first)->second += value;
    }
  };
  make_and_write(
      samples.size(), activity,
      [&](std::int64_t index) { return Json(score(samples.image(index))).dump(); }, add, fleet,
      progress);
  return Json::parse(fleet.once([&] {
           for (auto& [name, sum] : sums) sum /= counts.at(name);
           return Json(sums).dump();
         }))
      .get<Metrics>();
}

Metrics score_codec(const Model& model, const Samples& samples, bool timed, Fleet& fleet,
                    Progress& progress) {
  using Clock = std::chrono::steady_clock;
  const ImageCoder coder(model, fleet.lanes());
  const auto score = [&](const Image& image) {
    Lanes own(1);
    const Clock::time_point began = Clock::now();
    const ImageCoder::Encoded encoded = coder.encode(image, own);
    const Clock::time_point written = Clock::now();
    const Image decoded =
        coder.draw(coder.decode(Container::parse(encoded.file)), image.size(), own);
    const Clock::time_point read = Clock::now();
    Metrics metrics = score_image(image, decoded, encoded.file.size());
    metrics.emplace_back("estimated_bpp", coder.expected_bits(encoded).sum().item<double>() /
                                              static_cast<double>(image.height * image.width));
    if (!timed) return metrics;
    metrics.emplace_back("encode_seconds", std::chrono::duration<double>(written - began).count());
    metrics.emplace_back("decode_seconds", std::chrono::duration<double>(read - written).count());
    return metrics;
  };
  Metrics metrics = mean_over_images(samples, score, "scoring", fleet, progress);
  metrics.emplace_back("images", samples.size());
  return metrics;
}

}  // namespace bitflock
