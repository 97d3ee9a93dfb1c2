#pragma once

#include "bitflock/quant/min_cut.h"
#include "bitflock/quant/precision.h"
#include "bitflock/quant/sensitivity.h"
#include "bitflock/quant/step_work.h"

namespace bitflock {

/// A model this quick spends its time in the runtime's overheads, whatever its precision.
inline constexpr double kLeastMilliseconds = 0.08;
/// A smaller gain may be only the table's own error.
inline constexpr double kLeastSpeedup = 1.08;

/// What a float graph costs in a target's runtime, for each choice of the nodes that run in
/// integers. That includes going from codes to floats and back, and between the layouts in which
/// the two kinds of convolution keep their maps. Nodes go by their first outputs.
class Timetable {
 public:
  /// The target has costs. The graph must outlive this.
  Timetable(const Graph& graph, Sizes sizes, const Target& target);

  /// The nodes that can run in integers.
  [[nodiscard]] TensorSet candidates() const;
  /// Those of them that do so in a quantized `twin` of the graph.
  [[nodiscard]] TensorSet integer_in(const Graph& twin) const;
  /// Likewise, where these layers and tensors are quantized.
  [[nodiscard]] TensorSet integer_with(const TensorSet& layers, TensorSet codes,
                                       bool products) const;

  struct Entry {
    std::string node;  // its name
    std::string kind;
    double milliseconds;
  };
  /// For one sample.
  [[nodiscard]] std::vector<Entry> entries(const TensorSet& integer, const CostTable& costs) const;
  [[nodiscard]] double milliseconds(const TensorSet& integer, const CostTable& costs) const;
  /// Of the float graph's: the mean over the kinds of CPU, or over 1 if any of them is slower and
  /// the target does not trade between them.
  [[nodiscard]] double share_of_time(const TensorSet& integer) const;

  struct Terms {
    std::map<std::string, bool> settled;       // whether a node runs in integers
    std::map<std::string, double> for_codes;   // what it costs to quantize a tensor
    std::map<std::string, double> for_layers;  // and to run a layer in integers
  };
  struct Plan {
    TensorSet integer;
    TensorSet rounded;  // the tensors whose cost is due
  };
  /// With the least sum of those costs and of its time, which counts as a share of the float
  /// graph's.
  [[nodiscard]] Plan cheapest(const Terms& terms) const;

 private:
  using Choice = MinCut::Choice;
  /// It is due if the first choice is yes and the second is no.
  struct Charge {
    Choice yes;
    Choice no;
    StepKind kind;
    Work work;
    bool in_integers;
    const Node* node;
  };
  /// Whether a node takes its maps, and leaves them, with their channels last.
  struct Layouts {
    Choice in = MinCut::kNo;
    Choice out = MinCut::kNo;
  };

  [[nodiscard]] bool can_be_integer(const Node& node) const;
  [[nodiscard]] bool gives_codes(const Node& node) const;
  [[nodiscard]] bool may_give_floats(const Node& layer) const;
  [[nodiscard]] Choice choice_of(const Node* node) const;
  void add_choices();
  void fuse_curve_after(const std::string& tensor);
  void charge_node(const Node& node);
  void charge_conversions(const std::string& tensor);
  void charge_layouts(const std::string& tensor);
  [[nodiscard]] Layouts layouts_of(const Node& node);
  [[nodiscard]] std::vector<bool> solve(const Terms& terms,
                                        const std::function<double(const Charge&)>& price) const;

  const Graph& graph_;
  Sizes sizes_;
  const Target& target_;
  Links links_{graph_};
  TensorSet before_layers_ = before_layers(graph_);
  /// Whether its arithmetic takes and gives codes. Else only layers read them, and all that follows
  /// a layer is fused into it.
  bool has_integer_arithmetic_ = !target_.integer_operators.empty();
  std::set<const Node*> layers_;
  MinCut rules_;
  std::map<const Node*, Choice> is_integer_;
  std::map<const Node*, Layouts> layouts_;
  std::set<const Node*> fused_;  // the nodes of a SiLU or GELU
  struct Rounding {
    Choice is_quantized;
    Choice is_repeated;  // from codes that were rounded before
  };
  std::map<std::string, Rounding> roundings_;
  std::vector<Charge> charges_;
};

}  // namespace bitflock
