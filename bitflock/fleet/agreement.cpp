// The verbs that find out whether the workers have the same thing.

#include "bitflock/base/digest.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/fleet/majority.h"

namespace bitflock {
namespace {

constexpr auto kAnswer = &std::pair<std::string, std::string>::second;

}  // namespace

void Fleet::require_same(std::string_view subject, const std::function<Facts()>& facts) {
  if (transport_->size() == 1) return;
  Facts own;
  const auto split =
      odd_one_out(ask_each([&] { return digest((own = facts()).bytes()); }), kAnswer);
  if (!split) return;
  const std::size_t rank = transport_->rank();
  const auto answers =
      ask_each([&] { return rank == split->odd || rank == split->usual ? own.bytes() : ""; });
  const auto& [odd_name, odd] = answers[split->odd];
  const auto& [usual_name, usual] = answers[split->usual];
  const Facts::Difference difference =
      Facts::difference(Facts(odd), Facts(usual))
          .value_or(Facts::Difference{"the order", "one", "another"});
  throw SharedError(
      InputError::kStatus,
      fmt::format("{} must be the same on all workers, but {} is {} for {} and {} for {}", subject,
                  difference.name, difference.first.value_or("missing"), odd_name,
                  difference.second.value_or("missing"), usual_name));
}

void Fleet::compare_machines(const std::string& kind) {
  const auto kinds = ask_each([&] { return kind; });
  const auto split = odd_one_out(kinds, kAnswer);
  machines_differ_ = split.has_value();
  if (!split) return;
  voice_->note(
      fmt::format("warning: {} has another kind of CPU or GPU ({}) than {} ({}); the run goes on, "
                  "but the promise of "
                  "the same bytes does not hold",
                  kinds[split->odd].first, kinds[split->odd].second, kinds[split->usual].first,
                  kinds[split->usual].second));
}

bool Fleet::unify(std::string_view subject, std::string& replica) {
  if (transport_->size() == 1) return false;
  const auto split = odd_one_out(ask_each([&] { return digest(replica); }), kAnswer);
  if (!split) return false;
  if (!machines_differ_)
    throw SharedError(
        RunError::kStatus,
        fmt::format("{} and {} no longer hold the same {}, which points to faulty "
                    "memory or a faulty processor; the last checkpoint is from before that",
                    name_of(split->odd), name_of(split->usual), subject));
  replica = once([&] { return replica; });
  return true;
}

}  // namespace bitflock
