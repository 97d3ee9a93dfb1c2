#pragma once

// The JSON files that timm and Hugging Face save beside a model.

#include <nlohmann/json.hpp>
#include <optional>

#include "bitflock/base/files.h"

namespace bitflock {

inline constexpr std::string_view kModelConfig = "config.json";
inline constexpr std::string_view kPreprocessorConfig = "preprocessor_config.json";

struct ConfigFile {
  fs::path path;
  nlohmann::json root;  // an object

  /// From the model's folder, or from above a folder called onnx. Nothing if the file is missing,
  /// or is a config.json of some other program that cannot be parsed.
  static std::optional<ConfigFile> beside(const fs::path& model, std::string_view name);

  [[noreturn]] void refuse(std::string_view reason) const;
};

/// Which model a folder's config files describe.
enum class Described : std::uint8_t { this_one, another, unknown };

/// They describe a file that has a hub's name, such as model.safetensors, or that of the config's
/// `architecture`; else the folder's only model.
Described described_by_configs(const fs::path& model, std::string_view architecture);

/// A member of an object; null if there is none.
const nlohmann::json& member(const nlohmann::json& object, std::string_view key);

}  // namespace bitflock
