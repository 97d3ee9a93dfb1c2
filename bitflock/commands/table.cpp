#include "bitflock/commands/commands.h"
#include "bitflock/stages/stage.h"

namespace bitflock {
namespace {

using Need = Command::Need;
using Operand = Command::Operand;

constexpr std::pair kNormalize = {"data.normalize=imagenet",
                                  "imagenet, unit, signed, raw or caffe, if bitflock asks"};

std::vector<Command> other_commands() {
  // clang-format off
  return {
    {"run", run_stages, "Run the stages of a recipe, one after the other",
     "recipe.yaml --model model.onnx --data images --out run", Operand::recipe, Need::optional, {}, "",
     {kNormalize, {"seed=1", "Any setting replaces the recipe's, in all stages"}}},
    {"resume", run_resume, "Continue a run that was stopped or has failed",
     "run --workers 3", Operand::run, Need::optional, {}, "",
     {{"data.on_error=skip", "Go on without damaged images"},
      {"fleet.timeout=300", "Seconds of silence after which a worker is lost (60)"}}},
    {.name = "eval", .run = run_eval, .help = "Score a model", .example = "run/model.onnx --data images --json",
     .data = Need::required, .role = {.scores = true}, .topics = "running scoring distortion",
     .usual = {kNormalize, {"eval.split=test", "val, test, train or holdout"},
               {"eval.images=1000", "How many are scored (all)"},
               {"train.teacher=float.onnx", "A float model to compare with"}}, .prints_json = true},
    {.name = "verify", .run = run_verify, .help = "Score and time a run's file in its target's runtime",
     .example = "run --json", .operand = Operand::run, .data = Need::optional, .role = {.scores = true},
     .topics = "running scoring distortion verifying",
     .usual = {{"eval.images=100", "How many are scored (as in the run)"},
               {"train.teacher=float.onnx", "The float original, if it has moved"},
               {"quant.target=openvino", "Another runtime than the run's"}},
     .prints_json = true, .has_workers = false},
    {.name = "predict", .run = run_predict, .help = "Run a model on images, folders or .npy arrays",
     .example = "run/model.onnx cat.jpg photos --out predictions", .topics = "running predicting",
     .usual = {kNormalize, {"detect.confidence=0.5", "The score that a box must exceed (0.25)"},
               {"detect.write=[yolo,coco]", "Any of pictures, coco, yolo and xview"}},
     .inputs = "images, folders or .npy files", .out = "DIR"},
    {.name = "encode", .run = run_encode, .help = "Compress an image with a codec",
     .example = "run/model.onnx cat.png --out cat.bfc", .inputs = "one image", .out = "FILE"},
    {.name = "decode", .run = run_decode, .help = "Restore an image that encode has compressed",
     .example = "run/model.onnx cat.bfc --out decoded.png", .inputs = "one coded file", .out = "IMAGE"},
    {.name = "report", .run = run_report,
     .help = "Compare runs on one page; codecs also with JPEG, WebP and published curves",
     .example = "run1 run2 --out report.html", .operand = Operand::none, .data = Need::optional,
     .topics = "scoring distortion", .inputs = "runs, sweeps, codecs or .json curves", .out = "FILE"},
    {.name = "inspect", .run = run_inspect,
     .help = "Describe a model, check it against a target, and with data rank its layers by error",
     .example = "model.onnx --data images quant.target=tensorrt", .data = Need::optional,
     .topics = "running scoring quantizing",
     .usual = {kNormalize, {"quant.target=tensorrt", "The runtime whose rules are checked"}}, .prints_json = true},
    {"doctor", run_doctor, "Check the install, this machine's fast paths, and the workers' exchange",
     "--hosts a:4,b:4", Operand::none},
  };
  // clang-format on
}

}  // namespace

std::span<const Command> all_commands() {
  static const std::vector<Command> commands = [] {
    std::vector<Command> all;
    for (const StageRow& stage : all_stages()) {
      if (!stage.makes_model()) continue;
      all.push_back({stage.name, run_stages, stage.help, stage.example, Operand::model,
                     Need::required, stage.role, stage.topics, stage.usual});
      all.back().usual.emplace_back(kNormalize);
    }
    std::ranges::move(other_commands(), std::back_inserter(all));
    return all;
  }();
  return commands;
}

const Command& command_named(std::string_view name) {
  return *std::ranges::find(all_commands(), name, &Command::name);
}

}  // namespace bitflock
