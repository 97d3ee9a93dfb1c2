#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <iostream>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/cli/completion.h"
#include "bitflock/fleet/arguments.h"
#include "bitflock/run/job.h"
#include "bitflock/run/variations.h"

namespace bitflock {
namespace {

enum class Need : std::uint8_t { none, optional, required };

// What the first word after a command is.
enum class Operand : std::uint8_t { none, model, recipe, run };
constexpr std::array kOperandNames = {"SETTINGS", "MODEL", "RECIPE", "RUN"};
constexpr std::array kOperandHelp = {"", "An ONNX file", "A YAML file of stages and settings",
                                     "A run folder"};

struct Command {
  const char* name;
  const char* help;
  const char* example;
  Operand operand;
  Need data;
  bool writes_run;
  const char* inputs = nullptr;  // what follows the operand
  const char* out = nullptr;     // what it writes, if that is no run

  [[nodiscard]] const char* operand_name() const {
    return kOperandNames.at(static_cast<std::size_t>(operand));
  }
};

constexpr std::array<Command, 13> kCommands = {{
    {"train", "Train or fine-tune a model in float",
     "zoo:resnet20 --data cifar10 --out run train.epochs=30", Operand::model, Need::required, true},
    {"calibrate", "Quantize a model to int8 without training", "model.onnx --data images --out run",
     Operand::model, Need::required, true},
    {"qat", "Calibrate if needed, then train the int8 model",
     "model.onnx --data images --out run --workers 2", Operand::model, Need::required, true},
    {"codebook", "Shrink a model 20 to 40 times by product quantization, then fine-tune it",
     "model.onnx --data images --out run codebook.size=1.5MB", Operand::model, Need::required,
     true},
    {"run", "Run the stages of a recipe, one after the other",
     "recipe.yaml --model model.onnx --data images --out run", Operand::recipe, Need::optional,
     true},
    {"resume", "Continue a run that was stopped or has failed", "run --workers 3", Operand::run,
     Need::optional, true},
    {"eval", "Score a model", "run/model.onnx --data images --json", Operand::model, Need::required,
     false},
    {"predict", "Run a model on images, folders or .npy arrays",
     "run/model.onnx cat.jpg photos --out predictions", Operand::model, Need::none, false,
     "images, folders or .npy files", "DIR"},
    {"encode", "Compress an image with a codec", "run/model.onnx cat.png --out cat.bfc",
     Operand::model, Need::none, false, "one image", "FILE"},
    {"decode", "Restore an image that encode has compressed",
     "run/model.onnx cat.bfc --out decoded.png", Operand::model, Need::none, false,
     "one coded file", "IMAGE"},
    {"report", "Compare runs on one page; codecs also with JPEG, WebP and published curves",
     "run1 run2 --out report.html", Operand::none, Need::optional, false,
     "folders of runs or sweeps, codecs or CompressAI's .json curves", "FILE"},
    {"inspect",
     "Describe a model, check it against a target, and with data rank its layers by error",
     "model.onnx --data images quant.target=tensorrt", Operand::model, Need::optional, false},
    {"doctor", "Check the install, this machine's fast paths, and the workers' exchange",
     "--hosts a:4,b:4", Operand::none, Need::none, false},
}};

constexpr int kMostParallel = 4096;
constexpr int kMostRetries = 1000;

CLI::Option* add_path(CLI::App& parser, const char* flag, std::string& path, const char* type,
                      const std::string& help) {
  return parser.add_option(flag, path, help)->type_name(type)->check([](const std::string& text) {
    return text.empty() ? "must not be empty" : "";
  });
}

void declare_resources(CLI::App& parser, const Command& command, Resources& resources) {
  parser.add_option("--workers", resources.workers, "Worker processes (1, or those of mpirun)")
      ->check(CLI::Range(1, kMostParallel));
  add_path(parser, "--hosts", resources.hosts, "LIST",
           "Hosts to reach by ssh, with their workers: a:4,b:4");
  parser
      .add_option("--threads", resources.threads, "Threads in each worker (its share of the cores)")
      ->check(CLI::Range(1, kMostParallel));
  parser.add_option("--device", resources.device, "Where to compute (cuda if there is a GPU)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  if (!command.writes_run) return;
  parser
      .add_option("--retries", resources.retries,
                  "Times to resume by itself after a worker is lost (0)")
      ->check(CLI::Range(0, kMostRetries));
}

void declare_start(CLI::App& parser, Job& job) {
  add_path(parser, "--out", job.out, "DIR", "Where to write (required, except for a dry run)");
  parser.add_flag("--force", job.force,
                  "Replace what that folder holds of a run, once this one is done");
  parser.add_option("--sweep", job.sweeps, "A run for each value, in folders below --out")
      ->type_name("KEY=A,B")
      ->allow_extra_args(false);
  CLI::Option* dry = parser.add_flag(
      "--dry-run", job.dry_run, "Check everything, run two steps, and estimate time and memory");
  parser.add_flag("--json", job.json, "Print that estimate as JSON")->needs(dry);
}

void declare(CLI::App& app, const Command& command, Job& job, Resources& resources,
             std::vector<std::string>& words) {
  const std::string name = command.name;
  const bool resumes = command.operand == Operand::run;
  CLI::App& parser = *app.add_subcommand(name, command.help);
  std::string words_help = kOperandHelp.at(static_cast<std::size_t>(command.operand));
  if (name == "train") words_help += " or zoo:NAME";
  if (command.inputs != nullptr)
    words_help += fmt::format("{}{}", words_help.empty() ? "The " : ", then ", command.inputs);
  words_help += words_help.empty() ? "Any" : ", then any";
  parser
      .add_option(name == "report" ? "RUN" : command.operand_name(), words,
                  words_help + " key=value settings")
      ->required(command.operand != Operand::none)
      ->type_name("");
  if (command.operand == Operand::recipe || resumes) {
    add_path(parser, "--model", job.model, "FILE",
             resumes ? "The run's model, if it has moved" : "In place of the recipe's");
  }
  if (command.data != Need::none) {
    add_path(parser, "--data", job.data, "DIR",
             resumes ? "The run's data, if it has moved"
                     : "Class folders, a plain folder of images, or IDX files")
        ->required(command.data == Need::required);
  }
  const bool starts_run = command.writes_run && !resumes;
  if (command.out != nullptr) {
    add_path(parser, "--out", job.out, command.out, "Where to write")->required();
    parser.add_flag("--force", job.force, "Replace files that are there, but never an input");
  }
  if (starts_run) declare_start(parser, job);
  if (name == "eval" || name == "inspect") parser.add_flag("--json", job.json, "Print JSON");
  declare_resources(parser, command, resources);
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

void sort_words(const std::vector<std::string>& words, const Command& command, Job& job) {
  const std::array<std::string*, 4> operands = {nullptr, &job.model, &job.recipe, &job.out};
  std::string* operand = operands.at(static_cast<std::size_t>(command.operand));
  for (const std::string& word : words) {
    if (!is_setting(word) && operand != nullptr && operand->empty()) {
      *operand = word;
    } else if (!is_setting(word) && command.inputs != nullptr) {
      job.inputs.push_back(word);
    } else {
      auto [key, value] = Settings::parse_assignment(word);
      job.given[key] = std::move(value);
    }
  }
  job.settings = Settings(job.given);
  if (operand != nullptr && operand->empty())
    throw InputError("{} is required; see 'bitflock {} --help'", command.operand_name(),
                     job.command);
  if (command.writes_run && job.out.empty() && !job.dry_run)
    throw InputError("--out is required; see 'bitflock {} --help'", job.command);
  variations_of(job);  // a mistake shows before any worker starts
  if (command.inputs == nullptr) return;
  if (job.inputs.empty() ||
      (job.inputs.size() > 1 && std::string_view(command.inputs).starts_with("one ")))
    throw InputError("{} needs {}{}", job.command, command.inputs,
                     operand != nullptr ? " after the model" : "");
}

void require_known_command(const std::string& word) {
  if (word.starts_with('-') || word == "settings" || word == "completion") return;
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
  std::string shell;
  app.add_subcommand("completion", "Print a script that completes commands, flags and settings")
      ->add_option("SHELL", shell)
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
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
  if (!shell.empty()) {
    std::cout << completion_script(app, shell);
    return 0;
  }
  if (job.command.empty()) {
    std::cout << (markdown ? settings_reference() : settings_help());
    return 0;
  }
  sort_words(words, *std::ranges::find(kCommands, job.command, &Command::name), job);
  return execute(job, resources, arguments);
}

}  // namespace
}  // namespace bitflock

int main(int count, char** values) {
  try {
    return bitflock::run(bitflock::unmarked({values + 1, values + count}));
  } catch (const std::exception& error) {
    return bitflock::report_early_failure(error);
  }
}
