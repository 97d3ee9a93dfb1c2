#include <algorithm>
#include <array>
#include <iostream>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/cli/completion.h"
#include "bitflock/commands/commands.h"
#include "bitflock/commands/execute.h"
#include "bitflock/fleet/arguments.h"
#include "bitflock/run/sweep_plan.h"

namespace bitflock {
namespace {

using Need = Command::Need;
using Operand = Command::Operand;
constexpr std::array kOperandNames = {"SETTINGS", "MODEL", "RECIPE", "RUN"};
constexpr std::array kOperandHelp = {"", "An ONNX file", "A YAML file of stages and settings",
                                     "A run folder"};

constexpr int kMostParallel = 4096;
constexpr int kMostRetries = 1000;

const char* operand_name(const Command& command) {
  return kOperandNames.at(static_cast<std::size_t>(command.operand));
}

std::string footer_of(const Command& command) {
  std::string usual;
  for (const auto& [setting, meaning] : command.usual)
    usual += fmt::format("  {:<28}{}\n", setting, meaning);
  if (!usual.empty())
    usual = fmt::format("Usual settings ('bitflock settings' lists all):\n{}\n", usual);
  return fmt::format("{}Example:\n  bitflock {} {}", usual, command.name, command.example);
}

CLI::Option* add_path(CLI::App& parser, const char* flag, std::string& path, const char* type,
                      const std::string& help) {
  return parser.add_option(flag, path, help)->type_name(type)->check([](const std::string& text) {
    return text.empty() ? "must not be empty" : "";
  });
}

void declare_resources(CLI::App& parser, const Command& command, Resources& resources) {
  if (command.has_workers) {
    parser.add_option("--workers", resources.workers, "Worker processes (1, or those of mpirun)")
        ->check(CLI::Range(1, kMostParallel).description(""));
    add_path(parser, "--hosts", resources.hosts, "LIST",
             "Hosts to reach by ssh, with their workers: a:4,b:4");
  }
  parser
      .add_option("--threads", resources.threads, "Threads in each worker (its share of the cores)")
      ->check(CLI::Range(1, kMostParallel).description(""));
  parser.add_option("--device", resources.device, "Where to compute (cuda if there is a GPU)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  if (!command.writes_run()) return;
  parser
      .add_option("--retries", resources.retries,
                  "Times to resume by itself after a worker is lost (0)")
      ->check(CLI::Range(0, kMostRetries).description(""));
}

void declare_start(CLI::App& parser, Job& job) {
  add_path(parser, "--out", job.out, "DIR", "Where to write (required, except for a dry run)");
  parser.add_flag("--force", job.force, "Replace a run in that folder, once this one is done");
  parser.add_option("--sweep", job.sweeps, "A run for each value, in folders below --out")
      ->type_name("KEY=A,B")
      ->allow_extra_args(false);
  CLI::Option* dry = parser.add_flag("--dry-run", job.dry_run,
                                     "Check all, run two steps, estimate time and memory");
  parser.add_flag("--json", job.json, "Print that estimate as JSON")->needs(dry);
}

void declare(CLI::App& app, const Command& command, Job& job, Resources& resources,
             std::vector<std::string>& words) {
  const std::string name(command.name);
  const bool takes_run = command.operand == Operand::run;
  const bool resumes = takes_run && command.writes_run();
  CLI::App& parser = *app.add_subcommand(name, command.help);
  std::string words_help = kOperandHelp.at(static_cast<std::size_t>(command.operand));
  if (command.role.teaches) words_help += " or zoo:NAME";
  if (command.inputs != nullptr)
    words_help += fmt::format("{}{}", words_help.empty() ? "The " : ", then ", command.inputs);
  words_help += words_help.empty() ? "Any" : "; any";
  parser
      .add_option(name == "report" ? "RUN" : operand_name(command), words,
                  words_help + " key=value")
      ->required(command.operand != Operand::none)
      ->type_name("");
  if (command.operand == Operand::recipe || resumes) {
    add_path(parser, "--model", job.model, "FILE",
             resumes ? "The run's model, if it has moved" : "In place of the recipe's");
  }
  if (command.data != Need::none) {
    add_path(parser, "--data", job.data, "DIR",
             takes_run ? "The run's data, if it has moved"
                       : "A folder of images, with or without labels")
        ->required(command.data == Need::required);
  }
  const bool starts_run = command.writes_run() && !resumes;
  if (command.out != nullptr) {
    add_path(parser, "--out", job.out, command.out, "Where to write")->required();
    parser.add_flag("--force", job.force, "Replace files that are there, but never an input");
  }
  if (starts_run) declare_start(parser, job);
  if (command.prints_json) parser.add_flag("--json", job.json, "Print JSON");
  declare_resources(parser, command, resources);
  parser.footer(footer_of(command));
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
  job.role = command.role;
  if (operand != nullptr && operand->empty())
    throw InputError("{} is required; see 'bitflock {} --help'", operand_name(command),
                     job.command);
  if (command.writes_run() && job.out.empty() && !job.dry_run)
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
  const Command nearest = std::ranges::min(all_commands(), {}, [&](const Command& command) {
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
  for (const Command& command : all_commands()) declare(app, command, job, resources, words);
  std::string group;
  CLI::App* settings = app.add_subcommand("settings", "List the key=value settings");
  settings->add_option("GROUP", group, "Only those that begin so, such as quant");
  settings->add_flag("--markdown", markdown, "As a Markdown table");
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
    std::cout << (markdown ? settings_reference() : settings_help(group));
    return 0;
  }
  sort_words(words, command_named(job.command), job);
  return execute(job, resources, arguments);
}

}  // namespace
}  // namespace bitflock

int main(int count, char** values) {
  int status = 0;
  try {
    status = bitflock::run(bitflock::unmarked({values + 1, values + count}));
  } catch (const std::exception& error) {
    status = bitflock::report_early_failure(error);
  }
  std::cout.flush();
  std::_Exit(status);  // LibTorch's destructors would take a quarter of a short command's time
}
