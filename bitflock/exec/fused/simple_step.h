#pragma once

#include "bitflock/exec/step.h"

namespace bitflock {

using Inputs = std::span<const Value>;

/// A step that packs nothing and has one output.
class SimpleStep : public Step {
 public:
  using Compute = std::function<Value(const Node&, Inputs)>;

  SimpleStep(Node node, Compute compute) : Step(std::move(node)), compute_(std::move(compute)) {}
  [[nodiscard]] std::vector<Value> run(Inputs inputs, const Packed* /*packed*/,
                                       Key /*key*/) const override {
    return {compute_(node(), inputs)};
  }

 private:
  Compute compute_;
};

inline std::unique_ptr<const Step> simple_step(Node node, SimpleStep::Compute compute) {
  return std::make_unique<SimpleStep>(std::move(node), std::move(compute));
}

}  // namespace bitflock
