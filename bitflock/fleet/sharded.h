#pragma once

#include "bitflock/fleet/fleet.h"

namespace bitflock {

/// Large results, one for each slice of some batches. Each stays on the worker that made it.
template <class Value>
class Sharded {
 public:
  /// Batch b has sizes[b] slices.
  Sharded(Fleet& fleet, const std::vector<std::int64_t>& sizes,
          const std::function<Value(std::int64_t batch, std::int64_t slice)>& make)
      : fleet_(fleet) {
    for (const std::int64_t size : sizes) values_.emplace_back(size);
    using Place = std::pair<std::int64_t, std::int64_t>;
    visit(
        fleet_.stream(batches(), slices_in(),
                      [](std::int64_t batch, std::int64_t slice) { return Place(batch, slice); }),
        [&](Place place) { values_[place.first][place.second] = make(place.first, place.second); });
  }

  [[nodiscard]] std::int64_t batches() const { return std::ssize(values_); }

  /// `count` batches of `view(value)` for the verbs, going round the kept ones.
  template <class View>
  auto stream(std::int64_t count, View view) {
    return fleet_.stream(count, slices_in(), [this, view](std::int64_t batch, std::int64_t slice) {
      return view(values_[batch % batches()][slice]);
    });
  }

  /// Each batch once, as pointers to its values.
  Stream<Value*> pointers() {
    return stream(batches(), [](Value& value) { return &value; });
  }

  void update(const std::function<void(Value&)>& change) {
    visit(pointers(), [&](Value* value) { change(*value); });
  }

 private:
  [[nodiscard]] std::function<std::int64_t(std::int64_t)> slices_in() const {
    return [this](std::int64_t batch) { return std::ssize(values_[batch % batches()]); };
  }

  template <class Item, class Work>
  void visit(Stream<Item> items, Work work) {
    while (!items.done()) {
      if (fleet_.stop_signal() != 0) throw Stopped(fleet_.stop_signal());
      fleet_.gather(items.next(), [&](const Item& item) {
        work(item);
        return std::string();
      });
    }
  }

  Fleet& fleet_;
  std::vector<std::vector<Value>> values_;
};

}  // namespace bitflock
