#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <iostream>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/run/job.h"

namespace bitflock {
namespace {

enum class Need : std::uint8_t { none, optional, required };

struct Command {
  const char* name;
  const char* help;
  const char* example;
  Need data;
  bool writes_run;
};

constexpr std::array<Command, 6> kCommands = {{
    {"train", "Train or fine-tune a model in float",
     "zoo:resnet20 --data cifar10 --out run train.epochs=30", Need::required, true},
    {"calibrate", "Quantize a model to int8 without training", "model.onnx --data images --out run",
     Need::required, true},
    {"qat", "Calibrate if needed, then train the int8 model",
     "model.onnx --data images --out run --workers 2", Need::required, true},
    {"eval", "Score a model", "run/model.onnx --data images --json", Need::required, false},
    {"predict", "Run a model on images, folders or .npy arrays",
     "run/model.onnx cat.jpg photos --out predictions", Need::none, false},
    {"inspect", "Describe a model, and how a data folder fits it", "model.onnx --json",
     Need::optional, false},
}};

constexpr int kMostParallel = 4096;

void declare(CLI::App& app, const Command& command, Job& job, Resources& resources,
             std::vector<std::string>& words) {
  const std::string name = command.name;
  const CLI::Validator filled(
      [](const std::string& text) { return text.empty() ? "must not be empty" : ""; }, "");
  CLI::App& parser = *app.add_subcommand(name, command.help);
  std::string words_help = "An ONNX file";
  if (name == "train") words_help += " or zoo:resnet20";
  if (name == "predict") words_help += ", then the inputs";
  parser.add_option("MODEL", words, words_help + ", then any key=value settings")
      ->required()
      ->type_name("");
  if (command.data != Need::none) {
    parser.add_option("--data", job.data, "Class folders, a plain folder of images, or IDX files")
        ->required(command.data == Need::required)
        ->type_name("DIR")
        ->check(filled);
  }
  if (command.writes_run || name == "predict") {
    parser.add_option("--out", job.out, "The folder to write")
        ->required()
        ->type_name("DIR")
        ->check(filled);
  } else {
    parser.add_flag("--json", job.json, "Print JSON");
  }
  if (command.writes_run) parser.add_flag("--force", job.force, "Overwrite the run in that folder");
  parser.add_option("--workers", resources.workers, "Worker processes (1, or those of mpirun)")
      ->check(CLI::Range(1, kMostParallel));
  parser
      .add_option("--threads", resources.threads, "Threads in each worker (its share of the cores)")
      ->check(CLI::Range(1, kMostParallel));
  parser.add_option("--device", resources.device, "Where to compute (cpu)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  parser.footer(
      fmt::format("Example:\n  bitflock {} {}\n\n{}", name, command.example, settings_help()));
  parser.callback([&job, name] { job.command = name; });
}

// A word is a setting if it has an equals sign, unless it is plainly a path.
bool is_setting(const std::string& word) {
  const std::size_t equals = word.find('=');
  std::error_code unreadable;
  return equals != std::string::npos && word.find('/') > equals && !fs::exists(word, unreadable);
}

void sort_words(const std::vector<std::string>& words, Job& job) {
  for (const std::string& word : words) {
    if (!is_setting(word) && job.model.empty()) {
      job.model = word;
    } else if (!is_setting(word) && job.command == "predict") {
      job.inputs.push_back(word);
    } else {
      job.settings.assign(word);
    }
  }
  if (job.model.empty())
    throw InputError("MODEL is required; see 'bitflock {} --help'", job.command);
  if (job.command == "predict" && job.inputs.empty())
    throw InputError("predict needs an image, a folder or a .npy file after the model");
}

void require_known_command(const std::string& word) {
  if (word.starts_with('-') || word == "settings") return;
  const Command nearest = std::ranges::min(kCommands, {}, [&](const Command& command) {
    return edit_distance(word.substr(0, 100), command.name);
  });
  if (word != nearest.name)
    throw InputError("unknown command '{}'; did you mean '{}'? See 'bitflock --help'", word,
                     nearest.name);
}

int run(const std::vector<std::string>& arguments) {
  Job job;
  Resources resources;
  std::vector<std::string> words;
  bool markdown = false;
  CLI::App app(
      "Trains and compresses vision models, with the same result on any number of workers.",
      "bitflock");
  app.set_version_flag("--version", "bitflock " BITFLOCK_VERSION);
  app.require_subcommand(1);
  for (const Command& command : kCommands) declare(app, command, job, resources, words);
  app.add_subcommand("settings", "List all key=value settings")
      ->add_flag("--markdown", markdown, "As a Markdown table");
  if (!arguments.empty()) require_known_command(arguments.front());
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw InputError("{}; see 'bitflock {}--help'", error.what(),
                     chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }
  if (job.command.empty()) {
    std::cout << (markdown ? settings_reference() : settings_help());
    return 0;
  }
  sort_words(words, job);
  return execute(job, resources, arguments);
}

}  // namespace
}  // namespace bitflock

int main(int count, char** values) {
  try {
    return bitflock::run({values + 1, values + count});
  } catch (const std::exception& error) {
    return bitflock::report_early_failure(error);
  }
}
