#include "bitflock/data/tiles.h"

#include <cmath>

namespace bitflock {
namespace {

struct Span {
  std::int64_t start;
  std::int64_t length;
  double core_start;
  double core_end;
};

// Spread evenly, so they overlap by at least the share asked for.
std::vector<Span> spans_over(std::int64_t side, std::int64_t tile, double overlap) {
  const std::int64_t length = std::min(side, tile);
  const std::int64_t stride =
      std::max<std::int64_t>(1, std::llround(static_cast<double>(length) * (1 - overlap)));
  const std::int64_t steps = (side - length + stride - 1) / stride;
  std::vector<Span> spans = {{0, length, 0, static_cast<double>(side)}};
  for (std::int64_t step = 1; step <= steps; ++step) {
    const std::int64_t start = (side - length) * step / steps;
    const double seam = spans.back().core_end =
        static_cast<double>(spans.back().start + length + start) / 2;
    spans.push_back({start, length, seam, static_cast<double>(side)});
  }
  return spans;
}

}  // namespace

Box View::window_around(double x, double y) const {
  const auto start = [](double centre, std::int64_t length, std::int64_t side) {
    return std::clamp<std::int64_t>(std::llround(centre) - length / 2, 0, side - length);
  };
  return {start(y, window.height, image.height), start(x, window.width, image.width), window.height,
          window.width};
}

Tiling Tiling::of(const Settings& settings, Size input) {
  const std::int64_t side = settings.integer("detect.tile");
  return {{std::max<std::int64_t>(1, input.height * side / input.longest()),
           std::max<std::int64_t>(1, input.width * side / input.longest())},
          settings.real("detect.overlap"),
          settings.integer("detect.tile_above")};
}

bool Tiling::cuts(const ImageHeader& header) const {
  // A camera's photograph is large too, but so are the objects in it.
  constexpr std::int64_t kLargestPhotograph = 10000;
  constexpr std::int64_t kLargestOther = 2560;
  const std::int64_t usual =
      std::max(header.is_jpeg ? kLargestPhotograph : kLargestOther, tile.longest() * 3 / 2);
  return header.size.longest() > (above > 0 ? above : usual);
}

std::vector<View> Tiling::views(const ImageHeader& header) const {
  if (!cuts(header)) return {View::whole(header.size)};
  std::vector<View> views;
  const std::vector<Span> columns = spans_over(header.size.width, tile.width, overlap);
  for (const Span& row : spans_over(header.size.height, tile.height, overlap)) {
    for (const Span& column : columns) {
      views.push_back({header.size,
                       {row.start, column.start, row.length, column.length},
                       {column.core_start, row.core_start, column.core_end, row.core_end}});
    }
  }
  return views;
}

}  // namespace bitflock
