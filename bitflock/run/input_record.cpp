#include "bitflock/run/input_record.h"

#include "bitflock/base/digest.h"
#include "bitflock/run/run_folder.h"

namespace bitflock {

void InputRecord::expect(ExpectedInputs expected) {
  expected_ = std::move(expected);
  stand_ins_ = StandIns(fleet_.once([&] {
    return expected_.run.empty() ? ""
                                 : RunFolder(expected_.run).load(RunFolder::kDamaged)["images"];
  }));
  if (expected_.begins_to_skip) stand_ins_.use();
}

void InputRecord::add(const std::string& name, const Facts& facts) {
  const std::size_t index = digests_.size();
  const std::string key = std::to_string(index);
  digests_.push_back(digest(facts.bytes()));
  facts_[key] = facts.bytes();
  const Names& expected = expected_.digests;
  const auto is_expected = [&](const std::string& bytes) {
    return index < expected.size() && expected[index] == digest(bytes);
  };
  if (expected.empty() || is_expected(facts.bytes())) return;
  fleet_.once([&] {
    std::string before =
        expected_.run.empty() ? "" : RunFolder(expected_.run).load(RunFolder::kInputs)[key];
    const bool is_known = is_expected(before);
    if (!is_known || !stand_ins_.explain(Facts(before), facts))
      throw InputError(
          "cannot resume: {0} has changed since the {1} began{2}; restore it, or start a new {1}",
          name, expected_.began, is_known ? change_in(Facts(before), facts) : "");
    facts_[key] = std::move(before);
  });
}

std::string change_in(const Facts& before, const Facts& now) {
  const auto difference = Facts::difference(before, now);
  if (!difference) return "";
  if (!difference->first) return fmt::format(": {} is new", difference->name);
  if (!difference->second) return fmt::format(": {} is gone", difference->name);
  return fmt::format(": {} was {} and is {}", difference->name, *difference->first,
                     *difference->second);
}

}  // namespace bitflock
