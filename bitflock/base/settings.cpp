#include "bitflock/base/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"

namespace bitflock {
namespace {

[[noreturn]] void refuse(const SettingSpec& spec, std::string_view text) {
  throw InputError("setting {} must be {}, not '{}'", spec.key, spec.accepts(), text);
}

std::string_view unwrapped(std::string_view text, std::initializer_list<std::string_view> pairs) {
  for (const std::string_view pair : pairs) {
    if (text.size() >= 2 && text.front() == pair[0] && text.back() == pair[1]) {
      return trimmed(text.substr(1, text.size() - 2));
    }
  }
  return text;
}

template <class Number>
Number parse_number(const SettingSpec& spec, std::string_view text) {
  const std::string_view digits = text.starts_with('+') ? text.substr(1) : text;
  Number number{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  const auto real = static_cast<double>(number);
  if (error != std::errc{} || end != digits.end() || !std::isfinite(real) || real < spec.min ||
      real > spec.max) {
    refuse(spec, text);
  }
  return number;
}

std::int64_t parse_bytes(const SettingSpec& spec, std::string_view text) {
  static const std::map<std::string, double> units = {
      {"", 1},     {"b", 1},        {"k", 1e3}, {"kb", 1e3}, {"kib", 0x1p10}, {"m", 1e6},
      {"mb", 1e6}, {"mib", 0x1p20}, {"g", 1e9}, {"gb", 1e9}, {"gib", 0x1p30}};
  constexpr double kMost = 1e15;
  const std::string_view bare = unwrapped(text, {"''", "\"\""});
  double number = 0;
  const auto [end, error] = std::from_chars(bare.begin(), bare.end(), number);
  const auto unit = units.find(lower_case(trimmed({end, bare.end()})));
  const double bytes = error == std::errc{} && unit != units.end() ? number * unit->second : 0;
  if (!std::isfinite(bytes) || bytes < 1 || bytes > kMost) refuse(spec, text);
  return std::llround(bytes);
}

bool parse_boolean(const SettingSpec& spec, std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  refuse(spec, text);
}

std::string parse_text(const SettingSpec& spec, std::string_view text) {
  const std::string_view bare = unwrapped(text, {"''", "\"\""});
  if (bare.empty()) refuse(spec, text);
  if (spec.choices.empty()) return std::string(bare);
  std::string word = lower_case(bare);
  if (std::ranges::find(spec.choices, word) == spec.choices.end()) refuse(spec, text);
  return word;
}

template <class Parse>
auto parse_each(const SettingSpec& spec, const std::vector<std::string>& items, Parse parse_item) {
  std::vector<decltype(parse_item(spec, ""))> values;
  for (const std::string& item : items) values.push_back(parse_item(spec, item));
  return values;
}

template <class T>
std::string spell(const T& value) {
  return fmt::format("{}", value);
}

template <class T>
std::string spell(const std::vector<T>& items) {
  return fmt::format("[{}]", fmt::join(items, ","));
}

}  // namespace

const SettingSpec& spec_of(std::string_view key) {
  const auto specs = setting_specs();
  const auto found = std::ranges::find(specs, key, &SettingSpec::key);
  if (found != specs.end()) return *found;
  const std::string typed = lower_case(key.substr(0, 100));
  const auto& nearest = *std::ranges::min_element(specs, {}, [&](const SettingSpec& spec) {
    // "epochs" is as near to train.epochs as "train.epoch" is.
    const std::string_view last_part = spec.key.substr(spec.key.find('.') + 1);
    return std::min(edit_distance(typed, spec.key), edit_distance(typed, last_part) + 1);
  });
  throw InputError("unknown setting '{}'; did you mean '{}'? 'bitflock settings' lists them all",
                   key, nearest.key);
}

std::string SettingSpec::accepts() const {
  std::string range;
  if (std::isfinite(min)) range = fmt::format(" from {}", min);
  if (std::isfinite(max)) range += fmt::format(" to {}", max);
  const std::string options = fmt::format("{}", fmt::join(choices, ", "));
  switch (type) {
    case SettingType::integer:
      return min == max ? spell(min) : "a whole number" + range;
    case SettingType::real:
      return "a number" + range;
    case SettingType::bytes:
      return "a size such as 110000, 110kB, 1.5MB or 1.5MiB";
    case SettingType::boolean:
      return "true or false";
    case SettingType::integers:
      return "a list of whole numbers" + range;
    case SettingType::reals:
      return "a list of numbers" + range;
    case SettingType::texts:
      return "a list of " + (choices.empty() ? "names" : options);
    case SettingType::text:
      break;
  }
  if (choices.empty()) return "a path";
  return choices.size() == 1 ? options : "one of " + options;
}

Settings::Settings(const Changes& changes) {
  for (const auto& [key, value] : changes) {
    if (value) values_.emplace(key, *value);
  }
  fill_implied();
  for (const SettingSpec& spec : setting_specs()) {
    if (!spec.fallback.empty()) fill(spec.key, spec.fallback);
  }
}

Settings::Value Settings::parse(std::string_view key, std::string_view text) {
  const SettingSpec& spec = spec_of(key);
  text = trimmed(text);
  if (spec.type == SettingType::integer) return parse_number<std::int64_t>(spec, text);
  if (spec.type == SettingType::bytes) return parse_bytes(spec, text);
  if (spec.type == SettingType::real) return parse_number<double>(spec, text);
  if (spec.type == SettingType::boolean) return parse_boolean(spec, text);
  if (spec.type == SettingType::text) return parse_text(spec, text);
  const std::string_view inner = unwrapped(text, {"[]", "()"});
  return parse_items(key, inner.empty() ? std::vector<std::string>{} : split(inner, ","));
}

Settings::Value Settings::parse_items(std::string_view key, const std::vector<std::string>& items) {
  const SettingSpec& spec = spec_of(key);
  if (spec.type == SettingType::texts) return parse_each(spec, items, parse_text);
  if (spec.type == SettingType::integers && !items.empty())
    return parse_each(spec, items, parse_number<std::int64_t>);
  if (spec.type == SettingType::reals && !items.empty())
    return parse_each(spec, items, parse_number<double>);
  refuse(spec, spell(items));
}

std::pair<std::string, Settings::Value> Settings::parse_assignment(std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  if (equals == std::string_view::npos)
    throw InputError("unexpected argument '{}'; a setting is written key=value, without spaces",
                     assignment);
  std::string_view key = trimmed(assignment.substr(0, equals));
  for (int plus = 0; plus < 2 && key.starts_with('+'); ++plus) key.remove_prefix(1);
  return {std::string(key), parse(key, assignment.substr(equals + 1))};
}

void Settings::set(std::string_view key, std::string_view text) {
  values_.insert_or_assign(std::string(key), parse(key, text));
}

void Settings::fill(std::string_view key, std::string_view text) {
  if (!has(key)) set(key, text);
}

const Settings::Value& Settings::value(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) throw std::logic_error(fmt::format("setting {} has no value", key));
  return found->second;
}

std::string Settings::spelled(std::string_view key) const {
  return std::visit([](const auto& typed) { return spell(typed); }, value(key));
}

std::string Settings::comparable(std::string_view key) const {
  if (!has(key)) return "not set";
  return spec_of(key).is_path() ? "set" : spelled(key);
}

Facts Settings::facts() const {
  Facts facts;
  for (const SettingSpec& spec : setting_specs()) facts.add(spec.key, comparable(spec.key));
  return facts;
}

std::string settings_help(std::string_view start) {
  std::string help;
  for (const SettingSpec& spec : setting_specs()) {
    if (!spec.key.starts_with(start)) continue;
    help += fmt::format("  {:<22} {}\n  {:<22} Takes {}. Default: {}{}.\n", spec.key, spec.help, "",
                        spec.accepts(), spec.fallback, spec.derived);
  }
  if (help.empty()) spec_of(start);  // which throws, and names the nearest
  return "Settings, given as key=value; a list is written [a,b,c]:\n" + help;
}

std::string settings_reference() {
  std::string page =
      "# Settings\n\n"
      "Every command takes settings as `key=value`; `+key=value` and `++key=value` mean the same. "
      "A list is\nwritten `[a,b,c]`. Anything that can change a result is a setting, and a run's "
      "`recipe.yaml` holds the\nvalues that it used. This page is the output of `bitflock settings "
      "--markdown`.\n\n"
      "| Setting | Meaning | Takes | Default |\n|---|---|---|---|\n";
  for (const SettingSpec& spec : setting_specs()) {
    const std::string fallback =
        spec.fallback.empty() ? std::string(spec.derived) : fmt::format("`{}`", spec.fallback);
    page += fmt::format("| `{}` | {} | {} | {} |\n", spec.key, spec.help, spec.accepts(), fallback);
  }
  return page;
}

}  // namespace bitflock
