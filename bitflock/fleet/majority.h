#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

namespace bitflock {

/// Two workers that disagree.
struct Split {
  std::size_t odd;
  std::size_t usual;  // it has the commonest value; in a tie, the earliest
};

/// Nothing if `value_of` is the same for all.
template <class Item, class ValueOf>
std::optional<Split> odd_one_out(const std::vector<Item>& items, ValueOf value_of) {
  const auto sharing = [&](const Item& item) {
    return std::ranges::count(items, std::invoke(value_of, item), value_of);
  };
  if (sharing(items.front()) == std::ssize(items)) return std::nullopt;
  const auto usual = std::ranges::max_element(items, {}, sharing);
  const auto odd = std::ranges::find_if(items, [&](const Item& item) {
    return std::invoke(value_of, item) != std::invoke(value_of, *usual);
  });
  return Split{static_cast<std::size_t>(odd - items.begin()),
               static_cast<std::size_t>(usual - items.begin())};
}

}  // namespace bitflock
