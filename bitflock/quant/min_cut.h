#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace bitflock {

/// Finds the cheapest answers to many questions of yes or no, where each cost is due if one answer
/// is yes and another is no. That is a minimum cut of the graph of those costs.
class MinCut {
 public:
  using Choice = std::size_t;
  static constexpr Choice kYes = 0;
  static constexpr Choice kNo = 1;

  Choice add_choice() { return choices_++; }
  void charge(Choice yes, Choice no, double cost);
  void imply(Choice premise, Choice conclusion) { charge(premise, conclusion, HUGE_VAL); }

  /// By choice. What makes no difference is answered no.
  [[nodiscard]] std::vector<bool> solve() const;

 private:
  struct Arc {
    Choice to;
    double room;
  };

  /// How far each choice lies from yes along arcs with room, counted from 1; 0 if out of reach.
  static std::vector<int> levels_in(const std::vector<Arc>& arcs,
                                    const std::vector<std::vector<std::size_t>>& leaving);

  std::size_t choices_ = 2;
  std::vector<Arc> arcs_;  // each is followed by its reverse
};

}  // namespace bitflock
