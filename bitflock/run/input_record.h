#pragma once

#include "bitflock/graph/graph.h"
#include "bitflock/run/stand_ins.h"
#include "bitflock/train/checkpoint.h"

namespace bitflock {

/// What a run's inputs must be, since work has been done on them already.
struct ExpectedInputs {
  Names digests;  // in the order in which they are read; none if they are not known
  fs::path run;   // where that work lies, which has the facts behind the digests
  std::string_view began = "run";
  bool begins_to_skip = false;  // data.on_error was fail until now
};

/// What a run has read. All workers make the same calls.
class InputRecord {
 public:
  explicit InputRecord(Fleet& fleet) : fleet_(fleet) {}

  void expect(ExpectedInputs expected);
  /// Refuses an input that is not as expected.
  void add(const std::string& name, const Facts& facts);

  [[nodiscard]] const Names& digests() const {
    return expected_.digests.empty() ? digests_ : expected_.digests;
  }
  /// By the inputs' numbers.
  State take_facts() { return std::exchange(facts_, {}); }
  StandIns& stand_ins() { return stand_ins_; }
  [[nodiscard]] const StandIns& stand_ins() const { return stand_ins_; }

 private:
  Fleet& fleet_;
  ExpectedInputs expected_;
  StandIns stand_ins_;
  Names digests_;
  State facts_;
};

/// The first difference, as the end of a sentence; empty if there is none.
std::string change_in(const Facts& before, const Facts& now);

}  // namespace bitflock
