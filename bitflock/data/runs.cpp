#include "bitflock/data/runs.h"

#include <array>
#include <cmath>
#include <set>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::int64_t kFinerGrid = 5;  // on which COCO draws its edges

// Where an edge passes the centre of a column, the mask begins or ends.
void add_crossings(Point from, Point to, Size image, std::vector<std::int64_t>& crossings) {
  using Place = std::array<std::int64_t, 2>;
  const auto whole = [](double value) {
    return static_cast<std::int64_t>(std::trunc(value + 0.5));
  };
  const auto fine = [&](Point at) {
    return Place{whole(kFinerGrid * at.x), whole(kFinerGrid * at.y)};
  };
  Place start = fine(from);
  Place end = fine(to);
  const std::size_t along = std::abs(end[0] - start[0]) >= std::abs(end[1] - start[1]) ? 0 : 1;
  const std::size_t across = 1 - along;
  if (start[along] > end[along]) std::swap(start, end);
  const std::int64_t steps = end[along] - start[along];
  const double slope = static_cast<double>(end[across] - start[across]) /
                       static_cast<double>(std::max<std::int64_t>(steps, 1));
  Place last = start;
  for (std::int64_t step = 1; step <= steps; ++step) {
    Place next{};
    next[along] = start[along] + step;
    next[across] = whole(static_cast<double>(start[across]) + slope * static_cast<double>(step));
    const std::int64_t x = std::min(last[0], next[0]);
    if (last[0] != next[0] && x % kFinerGrid == kFinerGrid / 2 && x / kFinerGrid < image.width) {
      const std::int64_t row = (std::min(last[1], next[1]) + kFinerGrid / 2) / kFinerGrid;
      crossings.push_back(x / kFinerGrid * image.height +
                          std::clamp<std::int64_t>(row, 0, image.height));
    }
    last = next;
  }
}

Runs united(Runs runs) {
  std::ranges::sort(runs);
  Runs apart;
  for (const auto& [begin, end] : runs) {
    if (begin == end) continue;
    if (apart.empty() || begin > apart.back().second) apart.emplace_back(begin, end);
    apart.back().second = std::max(apart.back().second, end);
  }
  return apart;
}

// Calls use(x, top, bottom) for the runs, cut at the ends of the columns.
template <class Use>
void for_columns_of(const Runs& runs, Size image, Use use) {
  for (auto [begin, end] : runs) {
    while (begin < end) {
      const std::int64_t x = begin / image.height;
      const std::int64_t stop = std::min(end, (x + 1) * image.height);
      use(x, begin - x * image.height, stop - x * image.height);
      begin = stop;
    }
  }
}

double signed_area(const Polygon& polygon) {
  double twice = 0;
  for (std::size_t i = 0; i < polygon.size(); ++i) {
    const Point next = polygon[(i + 1) % polygon.size()];
    twice += polygon[i].x * next.y - next.x * polygon[i].y;
  }
  return twice / 2;
}

}  // namespace

Runs runs_of(const std::vector<Polygon>& outline, Size image) {
  Runs runs;
  for (const Polygon& part : outline) {
    std::vector<std::int64_t> crossings;
    for (std::size_t i = 0; i < part.size(); ++i)
      add_crossings(part[i], part[(i + 1) % part.size()], image, crossings);
    std::ranges::sort(crossings);
    for (std::size_t i = 0; i + 1 < crossings.size(); i += 2)
      runs.emplace_back(crossings[i], crossings[i + 1]);
  }
  return united(std::move(runs));
}

std::vector<Polygon> outline_of(const Runs& runs, Size image) {
  std::vector<Polygon> parts;
  for_columns_of(runs, image, [&](std::int64_t x, std::int64_t top, std::int64_t bottom) {
    const Rect box = Rect::of(Box{top, x, bottom - top, 1});
    parts.push_back({{box.left, box.top},
                     {box.right, box.top},
                     {box.right, box.bottom},
                     {box.left, box.bottom}});
  });
  return parts;
}

// It walks between the pixels, with the mask on its right, from each top edge that it has not met.
Polygon contour_of(const Runs& runs, Size image) {
  const auto covers = [&](std::int64_t x, std::int64_t y) {
    const std::int64_t at = x * image.height + y;
    const auto run = std::ranges::upper_bound(runs, at, {}, &Runs::value_type::second);
    return y >= 0 && y < image.height && run != runs.end() && run->first <= at;
  };
  std::set<std::pair<std::int64_t, std::int64_t>> met;
  Polygon largest;
  for_columns_of(runs, image, [&](std::int64_t x, std::int64_t y, std::int64_t /*bottom*/) {
    Polygon corners;
    for (std::int64_t dx = 1, dy = 0; dx != 1 || met.emplace(x, y).second;) {
      x += dx;
      y += dy;
      const bool on_right = covers(x + (dx - dy - 1) / 2, y + (dy + dx - 1) / 2);
      const bool on_left = covers(x + (dx + dy - 1) / 2, y + (dy - dx - 1) / 2);
      if (on_right && !on_left) continue;
      corners.push_back({static_cast<double>(x), static_cast<double>(y)});
      std::tie(dx, dy) = on_right ? std::pair(dy, -dx) : std::pair(-dy, dx);
    }
    if (signed_area(corners) > signed_area(largest)) largest = std::move(corners);
  });
  return largest;
}

std::int64_t pixels_in(const Runs& runs) {
  std::int64_t count = 0;
  for (const auto& [begin, end] : runs) count += end - begin;
  return count;
}

std::int64_t pixels_in_both(const Runs& a, const Runs& b) {
  std::int64_t count = 0;
  for (auto one = a.begin(), other = b.begin(); one != a.end() && other != b.end();) {
    count += std::max<std::int64_t>(
        0, std::min(one->second, other->second) - std::max(one->first, other->first));
    ++(one->second < other->second ? one : other);
  }
  return count;
}

Runs runs_from_counts(const std::vector<std::int64_t>& counts, Size image) {
  if (std::min(image.height, image.width) < 1 || image.width > kMaxImagePixels / image.height)
    throw InputError("no image has its mask's size of {}x{}", image.width, image.height);
  Runs runs;
  std::int64_t at = 0;
  for (std::size_t i = 0; i < counts.size(); at += counts[i++]) {
    if (counts[i] < 0 || counts[i] > image.height * image.width - at)
      throw InputError("its mask's counts do not fit its size of {}x{}", image.width, image.height);
    if (i % 2 == 1) runs.emplace_back(at, at + counts[i]);
  }
  return united(std::move(runs));
}

// Five bits a letter from '0' on, the lowest first, and a sixth that says that more follow. From
// the fourth on, a count is its signed difference from the last but one.

std::vector<std::int64_t> counts_in(std::string_view text) {
  std::vector<std::int64_t> counts;
  std::int64_t value = 0;
  std::int64_t unit = 1;
  for (const char letter : text) {
    const int digit = letter - '0';
    if (digit < 0 || digit >= 64 || unit > kMaxImagePixels * 32)
      throw InputError("its mask's counts are not compressed as COCO's are");
    value += digit % 32 * unit;
    unit *= 32;
    if (digit >= 32) continue;
    if (digit >= 16) value -= unit;
    counts.push_back(value + (counts.size() > 2 ? counts.end()[-2] : 0));
    value = 0;
    unit = 1;
  }
  return counts;
}

std::string counts_text(const Runs& runs, Size image) {
  std::vector<std::int64_t> counts;
  std::int64_t at = 0;
  for (const auto& [begin, end] : runs) {
    counts.insert(counts.end(), {begin - at, end - begin});
    at = end;
  }
  if (at < image.height * image.width) counts.push_back(image.height * image.width - at);
  std::string text;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    std::int64_t value = counts[i] - (i > 2 ? counts[i - 2] : 0);
    for (; value < -16 || value >= 16; value >>= 5)
      text += static_cast<char>('0' + 32 + (value & 31));
    text += static_cast<char>('0' + (value & 31));
  }
  return text;
}

}  // namespace bitflock
