#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace bitflock {

/// From opset `since` on, these attributes are the node's further inputs, in this order.
struct MovedAttributes {
  std::string_view op;
  std::int64_t since;
  std::array<std::string_view, 3> attributes;
};

inline constexpr std::array<MovedAttributes, 18> kMovedAttributes = {{
    {"Clip", 11, {"min", "max"}},
    {"Pad", 11, {"pads", "value"}},
    {"ReduceL1", 18, {"axes"}},
    {"ReduceL2", 18, {"axes"}},
    {"ReduceLogSum", 18, {"axes"}},
    {"ReduceLogSumExp", 18, {"axes"}},
    {"ReduceMax", 18, {"axes"}},
    {"ReduceMean", 18, {"axes"}},
    {"ReduceMin", 18, {"axes"}},
    {"ReduceProd", 18, {"axes"}},
    {"ReduceSum", 13, {"axes"}},
    {"ReduceSumSquare", 18, {"axes"}},
    {"Slice", 10, {"starts", "ends", "axes"}},
    {"Split", 13, {"split"}},
    {"Squeeze", 13, {"axes"}},
    {"TopK", 10, {"k"}},
    {"Unsqueeze", 13, {"axes"}},
    {"Upsample", 9, {"scales"}},
}};

}  // namespace bitflock
