#include "bitflock/zoo/config_file.h"

#include <algorithm>
#include <set>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/nesting.h"
#include "bitflock/base/text.h"

namespace bitflock {
namespace {

using Words = std::set<std::string_view>;

fs::path folder_of(const fs::path& model) {
  return fs::absolute(model).lexically_normal().parent_path();
}

// What the copies of one model in several formats and precisions have in common.
std::string family_of(const fs::path& model) {
  static const Words forms = {"bf16",      "bnb4", "fp16",  "fp32",      "int8",       "opt",
                              "optimized", "q4",   "q4f16", "quantized", "simplified", "uint8"};
  std::string name = lower_case(model.stem().string());
  for (std::size_t cut = name.find_last_of("._-");
       cut != std::string::npos && forms.contains(name.substr(cut + 1));
       cut = name.find_last_of("._-"))
    name.resize(cut);
  return name;
}

std::set<std::string> families_in(const fs::path& folder) {
  static const Words extensions = {".bin", ".ckpt", ".onnx", ".pt", ".pth", ".safetensors", ".tar"};
  std::set<std::string> families;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (extensions.contains(lower_case(entry.path().extension().string())) &&
        !entry.path().filename().string().starts_with('.'))
      families.insert(family_of(entry.path()));
  }
  return families;
}

}  // namespace

std::optional<ConfigFile> ConfigFile::beside(const fs::path& model, std::string_view name) {
  const UsingFile use("looking beside", model.string());
  const fs::path folder = folder_of(model);
  std::error_code unreadable;
  ConfigFile file{folder / name};
  if (!fs::is_regular_file(file.path, unreadable) && folder.filename() == "onnx")
    file.path = folder.parent_path() / name;
  if (!fs::is_regular_file(file.path, unreadable)) return std::nullopt;

  const std::string text = decode_text(read_file(file.path, "the model's config"));
  if (!line_of_too_many_brackets(text)) file.root = nlohmann::json::parse(text, nullptr, false);
  if (file.root.is_object()) return file;
  const auto holds = [&](std::string_view key) { return text.find(key) != std::string::npos; };
  if (name == kModelConfig &&
      std::ranges::none_of(Words{"\"architecture\"", "\"architectures\"", "\"model_type\""}, holds))
    return std::nullopt;
  file.refuse("it is not a whole JSON object");
}

void ConfigFile::refuse(std::string_view reason) const {
  throw InputError("cannot read the model's config '{}': {}; repair it, or move it away",
                   path.string(), reason);
}

Described described_by_configs(const fs::path& model, std::string_view architecture) {
  const auto is_named = [wanted = lower_case(architecture)](const std::string& family) {
    static const Words usual = {"encoder_model", "model", "pytorch_model", "vision_model"};
    // timm puts the name of the weights after a dot: resnet18.a1_in1k.
    return usual.contains(family) ||
           (!wanted.empty() && (family == wanted || family.starts_with(wanted + ".")));
  };
  const std::string own = family_of(model);
  if (is_named(own)) return Described::this_one;
  std::set<std::string> others = families_in(folder_of(model));
  others.erase(own);
  if (others.empty()) return Described::this_one;
  return std::ranges::any_of(others, is_named) ? Described::another : Described::unknown;
}

const nlohmann::json& member(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

}  // namespace bitflock
