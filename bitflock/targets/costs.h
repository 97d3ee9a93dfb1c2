#pragma once

// What the steps of a model cost in a runtime, for one image on one thread. bench/costs.py measures
// the rates, so that no run's choices rest on a timing of its own.

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace bitflock {

enum class StepKind : std::uint8_t {
  conv,
  narrow_conv,  // its input channels are no multiple of 4
  pointwise,
  depthwise,
  odd_depthwise,  // its channels are no multiple of 16
  product,        // of matrices, with a float result
  add,
  multiply,
  channel_gate,  // a Mul that broadcasts
  curve,         // any function of each value
  concat,
  move,
  resize,
  max_pool,
  average_pool,
  global_pool,
  swish,  // a curve of several nodes that the runtime fuses
  normalize,
  quantize,
  dequantize,
  transpose
};

/// The measures of a step's work, or the nanoseconds that one of each takes.
struct Work {
  double calls = 1;
  double products = 0;  // multiply-adds, with the filters padded to a multiple of 16
  double outputs = 0;
  double inputs = 0;  // as often as windows read them
  double weights = 0;
  double rows = 0;  // or pixels
};

struct CostTable {
  struct Rates {
    Work in_float;
    Work in_integers;
  };

  std::string_view cpu;  // the kind that it holds for
  std::map<StepKind, Rates> rates;

  [[nodiscard]] double nanoseconds(StepKind kind, const Work& work, bool in_integers) const {
    const Work& rate = in_integers ? rates.at(kind).in_integers : rates.at(kind).in_float;
    return rate.calls * work.calls + rate.products * work.products + rate.outputs * work.outputs +
           rate.inputs * work.inputs + rate.weights * work.weights + rate.rows * work.rows;
  }
};

const std::vector<CostTable>& onnxruntime_costs();
const std::vector<CostTable>& openvino_costs();

}  // namespace bitflock
