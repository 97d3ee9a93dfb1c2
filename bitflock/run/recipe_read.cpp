
#include <sstream>

#include "bitflock/base/text.h"
#include "bitflock/data/bounded_yaml.h"
#include "bitflock/run/recipe.h"
#include "bitflock/zoo/hub.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

using Changes = Settings::Changes;

constexpr std::size_t kMostStages = 100;
constexpr std::size_t kMostBases = 32;
constexpr std::uint64_t kLargest = 1U << 20U;

// Some settings say one thing in two ways, or follow from others. A nearer source's choice replaces
// those too.
void overlay(Changes& base, const Changes& nearer) {
  static const std::map<std::string, Names> replaced = {
      {"train.steps", {"train.epochs"}},
      {"train.epochs", {"train.steps"}},
      {"data.normalize", {"data.mean", "data.std"}},
      {"data.mean", {"data.normalize"}},
      {"data.std", {"data.normalize"}},

      {"quant.weight_bits", {"quant.guard"}},
      {"quant.activation_bits", {"quant.guard"}},
      {"quant.layers", {"quant.guard"}},
      {"quant.max_drop", {"quant.guard", "quant.judge_images"}}};
  for (const auto& [key, value] : nearer) {
    if (!value || !replaced.contains(key)) continue;
    for (const std::string& other : replaced.at(key)) base.erase(other);
    if (value == Settings::Value("caffe")) base.erase("data.channels");
  }
  for (const auto& [key, value] : nearer) base[key] = value;
}

// An editor shows these as spaces, so the parser's own words would not help.
std::string_view advice_on_blanks(const std::string& text) {
  return text.find("\u00a0") != std::string::npos ? "; replace its non-breaking spaces" : "";
}

// The line where it has its first content, or 0. YAML::LoadAll never ends on some texts.
int line_of_second_document(const std::string& text) {
  std::istringstream lines(text);
  bool has_begun = false;
  bool has_ended = false;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const bool is_mark = line.starts_with("---") || line.starts_with("...");
    has_ended |= is_mark && has_begun;
    const std::string_view content = trimmed(std::string_view(line).substr(is_mark ? 3 : 0));
    if (content.empty() || content.starts_with('#') || line.starts_with('%')) continue;
    if (has_ended) return number;
    has_begun = true;
  }
  return 0;
}

// What one file says, or several that extend each other.
struct Content {
  std::string model;
  std::string data;
  Changes shared;
  std::vector<std::pair<std::string, Changes>> stages;

  // As with the command line, the nearer file's shared settings also beat the stages' own.
  void extend_by(const Content& nearer) {
    if (!nearer.model.empty()) model = nearer.model;
    if (!nearer.data.empty()) data = nearer.data;
    overlay(shared, nearer.shared);
    for (auto& [name, own] : stages) {
      overlay(own, nearer.shared);
      for (const auto& [key, value] : nearer.shared) own.erase(key);
    }
    if (!nearer.stages.empty()) stages = nearer.stages;
  }
};

class Reader : public Content {
 public:
  explicit Reader(fs::path path) : path_(std::move(path)) {}

  void read(const std::string& text) {
    try {
      const YAML::Node top = load_bounded_yaml(text);
      if (line_ = line_of_second_document(text); line_ > 0)
        throw InputError("a second document begins");
      if (!top.IsMap())
        throw InputError("it is no YAML map with a line such as 'stages: [calibrate, qat]'");
      read_top(top);

    } catch (const YAML::Exception& error) {
      throw InputError("recipe '{}', line {}: not valid YAML ({}){}", path_.string(),
                       error.mark.line + 1, error.msg, advice_on_blanks(text));
    } catch (const InputError& error) {
      throw InputError("recipe '{}'{}: {}", path_.string(),
                       line_ > 0 ? fmt::format(", line {}", line_) : "", error.what());
    }
  }

  Names bases;

 private:
  [[noreturn]] void refuse(const YAML::Node& node, std::string_view problem) {
    line_ = node.Mark().line + 1;
    throw InputError("{}", problem);
  }

  static std::string scalar(const YAML::Node& node) {
    if (!node.IsScalar()) throw InputError("a single value is needed here");
    if (!node.Tag().ends_with("binary")) return node.Scalar();
    const std::vector<unsigned char> bytes = YAML::DecodeBase64(node.Scalar());
    return {bytes.begin(), bytes.end()};
  }

  [[nodiscard]] std::string located(const std::string& path) const {
    const char* home = std::getenv("HOME");
    if (path.starts_with("~/") && home != nullptr) return home + path.substr(1);
    return path.empty() || path.starts_with(kZooPrefix) || path.starts_with(kHubPrefix)
               ? path
               : (path_.parent_path() / path).string();
  }

  template <class Take>
  void for_each_entry(const YAML::Node& map, Take take) {
    std::set<std::string> seen;
    for (const auto& entry : map) {
      line_ = entry.first.Mark().line + 1;
      const std::string key = scalar(entry.first);
      if (!seen.insert(key).second) throw InputError("'{}' is given twice", key);
      take(key, entry.second);
    }
  }

  void read_top(const YAML::Node& top) {
    // First, since a later format may have keys that we do not know.
    if (const YAML::Node format = top["format"];
        format && scalar(format) != std::to_string(Recipe::kFormat))
      refuse(format, fmt::format("it has format {}; upgrade bitflock to open it", scalar(format)));
    for_each_entry(top, [&](const std::string& key, const YAML::Node& value) {
      if (key == "stages") {
        read_stages(value);
      } else if (key == "extends") {
        read_bases(value);
      } else if (key == "inputs") {
        read_inputs(value);
      } else if (key == "model" || (key == "data" && value.IsScalar())) {
        throw InputError("the path of the {} belongs under 'inputs:'", key);
      } else if (key != "format") {
        read_setting(key, value, shared);
      }
    });
  }

  void read_bases(const YAML::Node& names) {
    if (names.IsMap()) throw InputError("'extends' takes a recipe's path, or a list of them");
    if (names.IsScalar()) bases.push_back(located(scalar(names)));
    for (const YAML::Node& name : names) bases.push_back(located(scalar(name)));
  }

  void read_inputs(const YAML::Node& inputs) {
    if (!inputs.IsMap() && !inputs.IsNull())
      throw InputError("'inputs' holds 'model:' and 'data:'");
    for_each_entry(inputs, [&](const std::string& key, const YAML::Node& value) {
      if (key != "model" && key != "data")
        throw InputError("'inputs' holds 'model:' and 'data:', not '{}'", key);
      if (!value.IsNull()) (key == "model" ? model : data) = located(scalar(value));
    });
  }

  void read_stages(const YAML::Node& list) {
    if (!list.IsSequence() || list.size() == 0)
      throw InputError("'stages' must be a list, such as [calibrate, qat]");
    if (list.size() > kMostStages) throw InputError("there are over {} stages", kMostStages);
    for (const YAML::Node& item : list) {
      line_ = item.Mark().line + 1;
      const bool has_settings = item.IsMap() && item.size() == 1;
      const YAML::Node name = has_settings ? item.begin()->first : item;
      const YAML::Node settings = has_settings ? item.begin()->second : YAML::Node();
      if (!name.IsScalar() || !(settings.IsMap() || settings.IsNull()))
        throw InputError("a stage is a name, with any settings indented further below it");
      Changes& changes = stages.emplace_back(stage_named(name.Scalar()).name, Changes{}).second;
      for_each_entry(settings, [&](const std::string& key, const YAML::Node& value) {
        read_setting(key, value, changes);
      });
    }
  }

  void read_setting(const std::string& key, const YAML::Node& value, Changes& changes) {
    const bool is_group = std::ranges::any_of(
        setting_specs(), [&](const SettingSpec& spec) { return spec.key.starts_with(key + "."); });
    if (is_group && !value.IsMap() && !value.IsNull())
      throw InputError("'{}' is a group of settings, which go indented below it", key);
    if (is_group || (value.IsMap() && value.size() > 0 && key.find('.') == std::string::npos)) {
      for_each_entry(value, [&](const std::string& inner, const YAML::Node& inner_value) {
        read_setting(fmt::format("{}.{}", key, inner), inner_value, changes);
      });
      return;
    }
    if (!changes.emplace(key, value_of(spec_of(key), value)).second)
      throw InputError("'{}' is given twice", key);
  }

  [[nodiscard]] std::optional<Settings::Value> value_of(const SettingSpec& spec,
                                                        const YAML::Node& node) const {
    if (node.IsNull()) return std::nullopt;
    if (node.IsMap()) throw InputError("setting {} must be {}", spec.key, spec.accepts());
    if (node.IsScalar())
      return Settings::parse(spec.key, spec.is_path() ? located(scalar(node)) : scalar(node));
    Names items;
    for (const YAML::Node& item : node) items.push_back(scalar(item));
    return Settings::parse_items(spec.key, items);
  }

  fs::path path_;
  int line_ = 0;  // of what is being read
};

// Where tabs and spaces are mixed, a tab has the width at which the text makes sense.
Reader read_tabbed(const std::string& text, const fs::path& path) {
  std::exception_ptr first_error;
  for (const std::size_t tab_width : {4, 8, 2}) {
    try {
      Reader file(path);
      file.read(indented_by_spaces(text, tab_width));
      return file;
    } catch (const InputError&) {
      if (text.find('\t') == std::string::npos) throw;
      if (!first_error) first_error = std::current_exception();
    }
  }
  std::rethrow_exception(first_error);
}

// Adds what the file's bases say to `content`, and then what it says itself.
void take_in(const std::string& bytes, const fs::path& path,
             const std::function<std::string(const fs::path&)>& read_base, Content& content,
             Names& bases) {
  const Reader file = read_tabbed(decode_text(bytes), path);
  for (const std::string& base : file.bases) {
    bases.push_back(base);
    if (bases.size() > kMostBases)
      throw InputError("recipe '{}' extends itself, or more than {} others", path.string(),
                       kMostBases);
    take_in(read_base(base), base, read_base, content, bases);
  }
  content.extend_by(file);
}

}  // namespace

std::string Recipe::read(const fs::path& path) {
  if (size_of_file(path, "recipe") > kLargest)
    throw InputError("'{}' is no recipe: it is larger than the limit of 1 MiB", path.string());
  return read_file(path, "recipe");
}

Recipe Recipe::parse(const std::string& bytes, const fs::path& path, const Job& command,
                     const std::function<std::string(const fs::path&)>& read_base) {
  Content file;
  Recipe recipe;
  take_in(bytes, path, read_base, file, recipe.bases);
  if (file.stages.empty())
    throw InputError("recipe '{}': it needs a line such as 'stages: [calibrate, qat]'",
                     path.string());
  recipe.model = command.model.empty() ? file.model : command.model;
  recipe.data = command.data.empty() ? file.data : command.data;
  if (recipe.model.empty() || recipe.data.empty())
    throw InputError("recipe '{0}' names no {1}; give --{1}, or '{1}:' under 'inputs:'",
                     path.string(), recipe.model.empty() ? "model" : "data");
  Changes given = command.given;
  for (const auto& [name, own] : file.stages) {
    Changes changes = file.shared;
    overlay(changes, own);
    overlay(changes, given);
    recipe.stages.push_back({name, Settings(changes)});
    // Later stages go on with the head that this one has trained.
    if (stage_named(name).role.teaches) {
      file.shared.erase("train.head");
      given.erase("train.head");
    }
  }
  return recipe;
}

}  // namespace bitflock
