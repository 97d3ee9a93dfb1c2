#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <variant>
#include <vector>

#include "bitflock/base/facts.h"

namespace bitflock {

enum class SettingType : std::uint8_t {
  integer,
  real,
  boolean,
  text,
  integers,
  reals,
  texts,
  bytes
};

/// The one declaration of a setting. Parsing, help, recipes and the reference page derive from it.
struct SettingSpec {
  std::string_view key;
  SettingType type;
  /// The default, as a user would type it. If it is empty, `derived` says where it comes from.
  std::string_view fallback;
  std::string_view derived;
  std::string_view help;
  std::vector<std::string_view> choices;
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();

  /// If not, it only says how a run is looked after, and a resumed run may have another value.
  bool changes_result = true;
  /// Whether a written model keeps it in its metadata.
  bool is_stored = false;

  [[nodiscard]] bool is_path() const { return type == SettingType::text && choices.empty(); }
  /// What a value must be, in words.
  [[nodiscard]] std::string accepts() const;
};

std::span<const SettingSpec> setting_specs();
/// An unknown key is an error that suggests the nearest one.
const SettingSpec& spec_of(std::string_view key);

/// For --help: some settings as a user would type them, each with what it does.
using UsualSettings = std::vector<std::pair<const char*, const char*>>;

/// Where a setting has an effect.
struct SettingUse {
  std::string_view keys;   // one, or with a dot at its end a group
  std::string_view topic;  // a command or stage must read one of these; empty for all
  std::string_view needs;  // a setting that must have, or list, one of these
  std::string_view values;

  static SettingUse of(std::string_view key);
};

/// The values of a run's settings. A setting with a derived default has none until it is filled.
class Settings {
 public:
  using Value = std::variant<std::int64_t, double, bool, std::string, std::vector<std::int64_t>,
                             std::vector<double>, std::vector<std::string>>;

  /// What one source of settings says. Nothing, as a value, asks for the default.
  using Changes = std::map<std::string, std::optional<Value>>;

  explicit Settings(const Changes& changes = {});

  static Value parse(std::string_view key, std::string_view text);
  /// For a list whose items are already apart.
  static Value parse_items(std::string_view key, const std::vector<std::string>& items);
  /// Takes `key=value`, `+key=value` or `++key=value`.
  static std::pair<std::string, Value> parse_assignment(std::string_view assignment);

  void set(std::string_view key, std::string_view text);
  /// Sets a derived default: does nothing if the setting has a value.
  void fill(std::string_view key, std::string_view text);
  /// Leaves a derived default to be filled again.
  void forget(const std::string& key) { values_.erase(key); }
  /// Whether it has this value.
  [[nodiscard]] bool is(std::string_view key, std::string_view text) const {
    return find(key) == Value(std::string(text));
  }
  [[nodiscard]] bool has(std::string_view key) const { return values_.contains(key); }

  [[nodiscard]] const Value& value(std::string_view key) const;
  [[nodiscard]] std::optional<Value> find(std::string_view key) const {
    return has(key) ? std::optional(value(key)) : std::nullopt;
  }
  /// The value as `set` would take it.
  [[nodiscard]] std::string spelled(std::string_view key) const;

  /// The value for a comparison. A path is only "set", since what lies there is what counts.
  [[nodiscard]] std::string comparable(std::string_view key) const;
  /// Those of all settings.
  [[nodiscard]] Facts facts() const;

  [[nodiscard]] std::int64_t integer(std::string_view key) const { return get<std::int64_t>(key); }
  [[nodiscard]] double real(std::string_view key) const { return get<double>(key); }
  [[nodiscard]] bool boolean(std::string_view key) const { return get<bool>(key); }
  [[nodiscard]] std::string text(std::string_view key) const { return get<std::string>(key); }
  template <class Item>
  [[nodiscard]] std::vector<Item> list(std::string_view key) const {
    return get<std::vector<Item>>(key);
  }

 private:
  /// The defaults that follow from which other settings were given.
  void fill_implied();
  template <class T>
  [[nodiscard]] T get(std::string_view key) const {
    return std::get<T>(value(key));
  }

  std::map<std::string, Value, std::less<>> values_;
};

/// For a terminal: the settings whose keys begin with `start`.
std::string settings_help(std::string_view start);
/// Every setting, as the Markdown page `docs/settings.md`.
std::string settings_reference();

}  // namespace bitflock
