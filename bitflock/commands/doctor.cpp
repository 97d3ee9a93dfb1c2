#include <ATen/ops/full.h>

#include "bitflock/commands/commands.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/mpirun.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/calibrate.h"
#include "bitflock/tasks/table.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/workspace/open_model.h"

namespace bitflock {
namespace {

constexpr std::int64_t kSide = 32;

class NoiseImages : public ImageSource {
 public:
  [[nodiscard]] std::int64_t size() const override { return 8; }
  [[nodiscard]] Image load(std::int64_t index) const override {
    Image image = Image::blank(kSide, kSide, 3);
    Random random(Key(0).with(Purpose::probe).with(index));
    for (std::uint8_t& pixel : image.pixels) pixel = static_cast<std::uint8_t>(random.below(256));
    return image;
  }
};

std::string row(std::string_view label, std::string_view text) {
  return fmt::format("{:<20}{}\n", label, text);
}

std::string describe_machine(Fleet& fleet) {
  const kernels::Cpu cpu = kernels::this_cpu();
  const Runtime runtime{.device = fleet.device(), .cpu = cpu};
  const std::string absence(gpu_absence());
  const std::string unused = absence.empty() ? "not in use" : "none: " + absence;
  return row("  CPU", machine_kind()) +
         row("  GPU",
             runtime.device.is_cpu() ? unused : fmt::format("number {}", runtime.device.index())) +
         row("  threads", std::to_string(fleet.threads().count())) +
         row("  vector kernels", kernels::instruction_set()) +
         row("  int8 forward", cpu.vnni ? "AVX-512 VNNI" : "16-bit pairs (no AVX-512 VNNI)") +
         row("  backward", runtime.fastest_gradients()) +
         row("  bfloat16", runtime.has_bfloat16() ? "yes" : "no");
}

// Workers that are alike and on one host share their lines.
std::string describe_workers(Fleet& fleet) {
  const auto answers = fleet.ask_each([&] { return describe_machine(fleet); });
  const auto host_of = [](const std::string& name) { return name.substr(name.rfind(' ')); };
  std::string text;
  for (std::size_t first = 0, end = 1; first < answers.size(); first = end++) {
    const auto& [name, machine] = answers[first];
    while (end < answers.size() && answers[end].second == machine &&
           host_of(answers[end].first) == host_of(name)) {
      ++end;
    }
    text +=
        fmt::format("{}{}\n{}", name,
                    end - first > 1 ? fmt::format(", and {} more", end - first - 1) : "", machine);
  }
  return text;
}

// Takes a model all the way to an int8 file, and compares that with the float model.
std::string test_quantization(Fleet& fleet) {
  constexpr double kLeastSqnr = 20;
  Settings settings;
  settings.set("data.normalize", "imagenet");
  settings.set("task", all_tasks().back().name);
  const SourceModel source = open_model(build_resnet20({3, kSide, kSide, 10, Key(0)}), settings,
                                        fleet, {}, nullptr, nullptr, {.compresses = true});
  const PlainSlices slices{Samples(std::make_shared<NoiseImages>(), {}), source.how, 2};
  Progress silence;
  const Model folded{fold_batch_norm(source.model.graph), source.model.runtime};
  const Precisions precisions = Precisions::of(folded.graph, settings);
  const std::unique_ptr<Task> task = source.handler->task(source, settings);
  Calibration calibration(
      folded, precisions,
      {slices, folded.graph.output_names(), QuantOptions::of(settings), fleet, silence, *task});
  const std::string file = serialize_onnx(freeze(calibration.finished(precisions)));
  const Model quantized{import_graph(parse_onnx(file, "test"), "test"), source.model.runtime};
  const double sqnr = evaluate({quantized}, source.model, *task, slices, fleet, silence)
                          .models.front()
                          .front()
                          .second;
  if (sqnr >= kLeastSqnr) return fmt::format("ok (an int8 ResNet-20 has {:.1f} dB)", sqnr);
  throw RunError("an int8 test model has only {:.1f} dB: this build computes wrongly here", sqnr);
}

// Returns the seconds for one sum of so many floats, in which every worker has a part.
double time_sums(Fleet& fleet, std::int64_t workers, std::int64_t floats, std::int64_t repeats) {
  auto stream = fleet.stream(
      repeats, [=](std::int64_t) { return workers; },
      [](std::int64_t, std::int64_t slice) { return slice; });
  std::vector<at::Tensor> terms(workers);  // each thread fills in its own
  const auto term_of = [&](std::int64_t slice) {
    if (!terms[slice].defined())
      terms[slice] = at::full({floats}, slice + 1, at::dtype(at::kFloat).device(fleet.device()));
    return terms[slice];
  };
  // The quickest, since connections and buffers are made on first use.
  double least = INFINITY;
  while (!stream.done()) {
    fleet.once([] {});  // so that all start together
    const auto began = std::chrono::steady_clock::now();
    const at::Tensor total = fleet.sum(stream.next(), term_of);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    least = std::min(least, seconds.count());
    if (!total.eq(workers * (workers + 1) / 2).all().item<bool>())
      throw RunError("a sum came back wrong; check this host's memory and network");
  }
  return least;
}

std::string test_exchange(Fleet& fleet) {
  set_activity("testing the exchange");
  const std::int64_t workers = std::ssize(fleet.ask_each([] { return std::string(); }));
  if (workers == 1 && fleet.device().is_cpu()) return "not tested; give --workers or --hosts";
  if (workers == 1) {
    const std::string fault = fleet.try_nccl();
    return fault.empty() ? "ok (NCCL, from one GPU to itself)" : "NCCL does not work: " + fault;
  }
  const double small = time_sums(fleet, workers, 1, 50);
  const double large = time_sums(fleet, workers, 4'000'000, 6);
  return fmt::format("ok ({} workers sum one number in {:.2f} ms, and 16 MB in {:.1f} ms, over {})",
                     workers, 1000 * small, 1000 * large, fleet.describe_exchange());
}

}  // namespace

std::string run_doctor(const Job& /*job*/, Fleet& fleet, Progress& /*progress*/) {
  std::string report = row("bitflock", BITFLOCK_VERSION) + row("LibTorch", libtorch_version());
  report += row("MPI", fleet.once(describe_engine));
  const std::string quantization = test_quantization(fleet);  // it may give up the GPU
  report += describe_workers(fleet);
  if (!fleet.device().is_cpu()) report += row("GPU check", "ok (it computes what the CPU does)");
  report += row("quantization", quantization);
  return report + row("exchange", test_exchange(fleet));
}

}  // namespace bitflock
