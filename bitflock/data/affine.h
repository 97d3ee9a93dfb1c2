#pragma once

#include <cmath>
#include <utility>

#include "bitflock/data/objects.h"

namespace bitflock {

/// (x, y) -> (xx x + xy y + x0, yx x + yy y + y0)
struct Affine {
  double xx = 1, xy = 0, yx = 0, yy = 1, x0 = 0, y0 = 0;

  [[nodiscard]] Affine then(const Affine& next) const {
    return {next.xx * xx + next.xy * yx,           next.xx * xy + next.xy * yy,
            next.yx * xx + next.yy * yx,           next.yx * xy + next.yy * yy,
            next.xx * x0 + next.xy * y0 + next.x0, next.yx * x0 + next.yy * y0 + next.y0};
  }
  [[nodiscard]] Affine inverse() const {
    const double d = xx * yy - xy * yx;
    return Affine{.x0 = -x0, .y0 = -y0}.then({yy / d, -xy / d, -yx / d, xx / d});
  }
  [[nodiscard]] std::pair<double, double> operator()(double x, double y) const {
    return {xx * x + xy * y + x0, yx * x + yy * y + y0};
  }
  // Between the box around the moved corners, which is too loose for most objects, and that
  // around the moved ellipse.
  [[nodiscard]] Rect operator()(const Rect& box) const {
    const auto extent = [&](double across, double down) {
      const double a = std::abs(across * box.width());
      const double b = std::abs(down * box.height());
      return (a + b + std::hypot(a, b)) / 2;
    };
    const auto [x, y] = (*this)(box.x(), box.y());
    return Rect::around(x, y, extent(xx, xy), extent(yx, yy));
  }
};

}  // namespace bitflock
