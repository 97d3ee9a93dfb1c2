#include "bitflock/run/unused_settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

struct Use {
  std::string_view keys;     // one, or with a dot at its end a group
  std::string_view readers;  // stages and commands; empty for all
  std::string_view needs;    // a setting that must have, or list, one of these
  std::string_view values;
};

constexpr std::string_view kTraining = "train qat codebook";
constexpr std::string_view kQuantizing = "calibrate qat inspect";
constexpr std::string_view kScoring = "train calibrate qat codebook eval inspect report";
constexpr std::string_view kRunning = "train calibrate qat codebook eval inspect predict";

// The first row that matches counts, and a setting without one is taken everywhere. Task distill
// still writes into its file what the model is for.
constexpr auto kUses = std::to_array<Use>({
    {"train.batch"},
    {"train.slice"},
    {"train.gradients"},
    {"train.head", kScoring},
    {"train.teacher", kScoring},
    {"train.average", "train codebook"},
    {"train.batch_norm", "train codebook"},
    {"train.patience", kTraining, "train.schedule", "plateau"},
    {"train.", kTraining},
    {"data.augment", kTraining},
    {"data.scale", kTraining, "data.augment", "affine"},
    {"data.rotation", kTraining, "data.augment", "affine"},
    {"data.shear", kTraining, "data.augment", "affine"},
    {"data.ignore", kRunning, "task", "dense distill"},
    {"data.depth_scale", kRunning, "task", "dense distill"},
    {"data.val", kScoring},
    {"eval.", kScoring},
    {"zoo.encoder", "train", "task", "dense"},
    {"quant.arithmetic"},
    {"quant.batch_norm", "qat"},
    {"quant.freeze_ranges", "qat"},
    {"quant.freeze_norm", "qat", "quant.batch_norm", "live"},
    {"quant.percentile", kQuantizing, "quant.calibrator", "percentile"},
    {"quant.rounding_steps", kQuantizing, "quant.rounding", "learned"},
    {"quant.", kQuantizing},
    {"codebook.", "codebook"},
    {"detect.write", "predict", "task", "detect"},
    {"detect.fit_anchors", "train", "task", "detect"},
    {"detect.", kRunning, "task", "detect distill"},
    {"dense.heads", kRunning, "task", "dense distill"},
    {"dense.", kTraining, "task", "dense"},
    {"codec.metric", "train eval report", "task", "codec"},
    {"codec.", "train", "task", "codec"},
});

Use use_of(const std::string& key) {
  const auto* found = std::ranges::find_if(kUses, [&](const Use& use) {
    return use.keys.ends_with('.') ? key.starts_with(use.keys) : key == use.keys;
  });
  return found == kUses.end() ? Use{} : *found;
}

bool is_among(const std::string& word, std::string_view words) {
  return std::ranges::count(split(words, " "), word) > 0;
}

bool reads(const Recipe::Stage& stage, const Use& use) {
  return use.readers.empty() || is_among(stage.name, use.readers);
}

bool has_what_it_needs(const Settings& settings, const Use& use) {
  if (!settings.has(use.needs)) return false;
  return std::ranges::any_of(split(settings.spelled(use.needs), "[,]"),
                             [&](const std::string& value) { return is_among(value, use.values); });
}

}  // namespace

void require_read(const Settings::Changes& given, std::span<const Recipe::Stage> stages,
                  const std::string& model) {
  for (const auto& entry : given) {
    const std::string& key = entry.first;
    if (key.starts_with("zoo.") && !model.empty() && !model.starts_with(kZooPrefix))
      throw InputError("{} has no effect on '{}', only on a model zoo:NAME; leave it out", key,
                       model);
    const Use use = use_of(key);
    if (std::ranges::any_of(stages, [&](const auto& stage) { return reads(stage, use); })) continue;
    throw InputError("{} has no effect in {}, and is used only by {}; leave it out", key,
                     stages.size() == 1 ? stages.front().name : "any stage of this run",
                     fmt::join(split(use.readers, " "), ", "));
  }
}

void require_effective(const Settings::Changes& given, std::span<const Recipe::Stage> stages) {
  for (const auto& entry : given) {
    const Use use = use_of(entry.first);
    const auto has_effect = [&](const Recipe::Stage& stage) {
      return reads(stage, use) && has_what_it_needs(stage.settings, use);
    };
    if (use.needs.empty() || std::ranges::any_of(stages, has_effect)) continue;
    const std::string value = split(use.values, " ").front();
    if (use.needs == "task")
      throw InputError("{} has no effect, since it is for task {} and this is {}; leave it out",
                       entry.first, value, stages.front().settings.text("task"));
    throw InputError("{} has no effect unless {} {} {}; give that too, or leave it out",
                     entry.first, use.needs,
                     spec_of(use.needs).type == SettingType::texts ? "has" : "is", value);
  }
}

}  // namespace bitflock
