// Post-training quantization.

#include "bitflock/stages/judge.h"
#include "bitflock/stages/quantizing.h"

namespace bitflock {
namespace {

class CalibrateStage : public Stage {
 public:
  explicit CalibrateStage(const StageContext& context) : judge_(context, false) {}

  Graph make(StageJournal& journal) override {
    return journal.remember("calibrated model", [&] { return judge_.calibrated(); });
  }
  [[nodiscard]] std::optional<Graph> float_twin() const override { return judge_.float_twin(); }

 private:
  Judge judge_;
};

void resolve_calibrate(StageContext& context) {
  context.require_float_input("give the float model");
  resolve_quantizing(context);
}

}  // namespace

StageRow calibrate_row() {
  return {
      .name = "calibrate",
      .role = {.compresses = true},
      .resolve = resolve_calibrate,
      .plan = plan_as<CalibrateStage>,
      .quantizes = true,
      .efforts = calibration_efforts(),
      .topics = "running scoring quantizing",
      .help = "Post-training quantization (PTQ): make a model int8 without training",
      .example = "model.onnx --data images --out run",
      .usual = {{"quant.target=openvino", "Or onnxruntime (default), tensorrt, tidl, litert, qnn"},
                {"quant.max_drop=0.5", "Use mixed precision to lose at most so many points"},
                {"quant.weight_bits=4", "Bits in a weight (8)"},
                {"quant.rounding=learned", "AdaRound; compensated is GPTQ"}}};
}

}  // namespace bitflock
