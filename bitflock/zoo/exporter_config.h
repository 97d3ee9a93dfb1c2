#pragma once

#include <map>
#include <string>
#include <vector>

namespace bitflock {

/// What timm's or Hugging Face's config files say of a model's inputs and classes.
struct ExporterConfig {
  std::string source;  // for messages: "timm's config.json"
  /// Those of data.mean, data.std, data.channels, data.size, data.resize and data.crop_ratio that
  /// the files establish, spelled as on the command line.
  std::map<std::string, std::string> settings;
  std::vector<std::string> classes;
};

/// `model` is a file or hf:OWNER/NAME, which is downloaded unless it is cached. All is empty if
/// there are no such files, or if they may as well describe another model of the same folder.
ExporterConfig read_exporter_config(const std::string& model);

}  // namespace bitflock
