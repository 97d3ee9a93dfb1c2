#include "bitflock/run/sweep_plan.h"

#include <algorithm>
#include <cctype>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"

namespace bitflock {
namespace {

constexpr std::size_t kMostRuns = 1000;

// The commas of a list in brackets are its own.
std::vector<std::string> values_in(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  for (const char letter : text) {
    if (letter == '[') ++depth;
    if (letter == ']') --depth;
    if (letter == ',' && depth == 0) {
      values.emplace_back();
    } else {
      values.back() += letter;
    }
  }
  return values;
}

std::string folder_for(const Variation& variation, std::size_t index, std::size_t count) {
  constexpr std::size_t kLongest = 100;
  std::string name = fmt::format("{:0{}}", index + 1, std::to_string(count).size());
  for (const auto& [key, value] : variation.values) {
    const std::string shown = spec_of(key).is_path() ? fs::path(value).filename().string() : value;
    name += fmt::format("-{}={}", key, shown);
  }
  std::erase_if(name, [](char letter) { return letter == '[' || letter == ']'; });
  const auto is_odd = [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '.' && letter != '-' && letter != '=';
  };
  std::ranges::replace_if(name, is_odd, '_');
  return name.substr(0, kLongest);
}

}  // namespace

std::vector<Variation> variations_of(const Job& job) {
  std::vector<Variation> all = {{.job = job}};
  all[0].job.sweeps.clear();
  for (const std::string& sweep : job.sweeps) {
    const std::size_t equals = sweep.find('=');
    if (equals == std::string::npos)
      throw InputError("--sweep takes a setting and its values, such as seed=1,2,3, not '{}'",
                       sweep);
    const std::vector<std::string> values = values_in(std::string_view(sweep).substr(equals + 1));
    if (all.size() * values.size() > kMostRuns)
      throw InputError("the sweep has more than the limit of {} runs", kMostRuns);
    std::vector<Variation> wider;
    for (const Variation& base : all) {
      for (const std::string& text : values) {
        const auto [key, value] = Settings::parse_assignment(sweep.substr(0, equals + 1) + text);
        Variation& next = wider.emplace_back(base);
        if (!next.job.given.emplace(key, value).second)
          throw InputError("{} is swept, so it cannot be given again", key);
        next.values.emplace_back(key, trimmed(text));
      }
    }
    all = std::move(wider);
  }
  for (std::size_t i = 0; i < all.size() && !job.sweeps.empty(); ++i) {
    all[i].folder = folder_for(all[i], i, all.size());
    all[i].job.settings = Settings(all[i].job.given);
    if (!job.out.empty()) all[i].job.out = fs::path(job.out) / all[i].folder;
  }
  return all;
}

}  // namespace bitflock
