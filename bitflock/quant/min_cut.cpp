#include "bitflock/quant/min_cut.h"

#include <algorithm>
#include <utility>

namespace bitflock {

void MinCut::charge(Choice yes, Choice no, double cost) {
  // What is always due, or never, decides nothing.
  if (cost > 0 && yes != no && yes != kNo && no != kYes && (yes != kYes || no != kNo))
    arcs_.insert(arcs_.end(), {{no, std::min(cost, 1e100)}, {yes, 0}});
}

std::vector<int> MinCut::levels_in(const std::vector<Arc>& arcs,
                                   const std::vector<std::vector<std::size_t>>& leaving) {
  std::vector<int> levels(leaving.size(), 0);
  levels[kYes] = 1;
  std::vector<Choice> reached = {kYes};
  for (std::size_t i = 0; i < reached.size(); ++i) {
    for (const std::size_t arc : leaving[reached[i]]) {
      if (arcs[arc].room <= 0 || levels[arcs[arc].to] != 0) continue;
      levels[arcs[arc].to] = levels[reached[i]] + 1;
      reached.push_back(arcs[arc].to);
    }
  }
  return levels;
}

// Dinic's algorithm. Each path empties an arc exactly, so rounding cannot keep it going.
std::vector<bool> MinCut::solve() const {
  std::vector<Arc> arcs = arcs_;
  std::vector<std::vector<std::size_t>> leaving(choices_);
  for (std::size_t i = 0; i < arcs.size(); ++i) leaving[arcs[i ^ 1U].to].push_back(i);
  while (true) {
    std::vector<int> levels = levels_in(arcs, leaving);
    if (levels[kNo] == 0) return {levels.begin(), levels.end()};

    std::vector<std::size_t> tried(choices_, 0);
    std::vector<std::size_t> path;
    while (tried[kYes] < leaving[kYes].size()) {
      const Choice at = path.empty() ? kYes : arcs[path.back()].to;
      if (at == kNo) {
        double flow = HUGE_VAL;
        for (const std::size_t arc : path) flow = std::min(flow, arcs[arc].room);
        for (const std::size_t arc : std::exchange(path, {})) {
          arcs[arc].room -= flow;
          arcs[arc ^ 1U].room += flow;
        }
      } else if (tried[at] == leaving[at].size()) {
        levels[at] = 0;
        path.pop_back();
      } else if (const std::size_t arc = leaving[at][tried[at]];
                 arcs[arc].room > 0 && levels[arcs[arc].to] == levels[at] + 1) {
        path.push_back(arc);
      } else {
        ++tried[at];
      }
    }
  }
}

}  // namespace bitflock
