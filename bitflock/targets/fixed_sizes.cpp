#include "bitflock/targets/fixed_sizes.h"

#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

std::vector<Dimension> fixed_shape(const Port& input, bool takes_images, const Settings& settings) {
  std::vector<Dimension> shape = input.shape.value_or(std::vector<Dimension>{});
  const auto fix = [&](std::size_t axis, std::int64_t size) {
    if (axis < shape.size() && shape[axis].size < 0) shape[axis] = {size};
  };
  fix(0, 1);
  if (shape.size() == 4 && takes_images && settings.has("data.size")) {
    const auto sides = settings.list<std::int64_t>("data.size");
    const std::size_t rows = is_nchw(input) ? 2 : 1;
    fix(rows, sides.front());
    fix(rows + 1, sides.back());
  }
  if (!input.shape || std::ranges::any_of(shape, [](const Dimension& own) { return own.size < 0; }))
    throw InputError("quant.target={} needs a fixed size, and input '{}' has {}; export with one",
                     settings.text("quant.target"), input.name, input.shape_text());
  return shape;
}

}  // namespace

bool is_nchw(const Port& input) {
  if (!input.shape || input.shape->size() != 4) return false;
  const std::int64_t second = (*input.shape)[1].size;
  const std::int64_t last = (*input.shape)[3].size;
  return second > 0 && (last < 0 || second <= 4 || last > 4);
}

Graph with_fixed_sizes(Graph graph, const Settings& settings) {
  const Port* images = &main_input(graph);
  for (Port& input : graph.inputs) input.shape = fixed_shape(input, &input == images, settings);
  return graph;
}

}  // namespace bitflock
