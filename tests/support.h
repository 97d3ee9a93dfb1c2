#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <string>

#include "bitflock/graph/builder.h"
#include "bitflock/train/task.h"

namespace bitflock {

inline at::Tensor noise(const Ints& sizes, std::uint64_t seed, double deviation = 1) {
  return normal_tensor(sizes, deviation, Key(seed));
}

/// The size of the difference, as a share of the size of what was expected.
inline double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor exact = expected.to(at::kDouble);
  return ((actual.to(at::kDouble) - exact).norm() / exact.norm()).item<double>();
}

/// The message of the error that `action` throws.
template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// A graph under construction, with one input "x".
struct TestGraph {
  Graph graph{.inputs = {{"x"}}};
  Builder builder{graph};
  std::uint64_t seed = 100;

  std::string weights(const Ints& sizes, double deviation) {
    return builder.constant("w", noise(sizes, ++seed, deviation));
  }
  std::string node(std::string_view op, const Names& inputs, const Attributes& attributes = {}) {
    return builder.node(op, "t", inputs, attributes);
  }
  Graph finish(const std::string& output) {
    graph.outputs = {{output}};
    return graph;
  }
};

inline at::Tensor run_graph(const Graph& graph, const at::Tensor& input,
                            const Runtime& runtime = {}) {
  ThreadPool threads(1);
  return FixedModel({graph, runtime}, threads)({input}).front();
}

}  // namespace bitflock
