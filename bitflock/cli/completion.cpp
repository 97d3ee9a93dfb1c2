#include "bitflock/cli/completion.h"

#include <fmt/ranges.h>

#include "bitflock/base/settings.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

// Bash takes "key=value" for three words, and so wants only the value back.
constexpr std::string_view kBash = R"sh(_bitflock() {{
  local line=${{COMP_LINE:0:$COMP_POINT}} word words
  word=${{line##* }}
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    words='{commands} --help --version'
  elif [[ ${{COMP_WORDS[1]}} == completion ]]; then
    words='bash zsh fish'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{flags}    esac
  else
    case ${{COMP_WORDS[COMP_CWORD - 1]}} in
      --device) words='cpu cuda' ;;
      --data | --out | --model) return ;;
      *) if [[ $word == *=* ]]; then words='{values}'; else words='{keys}'; fi ;;
    esac
    # A file comes before a setting.
    [[ $word != *=* && -n $(compgen -f -- "$word") ]] && return
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
  [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${{COMPREPLY[@]#*=}}")
  [[ $word != *=* && ${{COMPREPLY[0]}} == *= ]] && compopt -o nospace 2>/dev/null
  return 0
}}
complete -o default -F _bitflock bitflock
)sh";

constexpr std::string_view kZsh = R"sh(#compdef bitflock
_bitflock() {{
  if ((CURRENT == 2)); then
    compadd -- {commands} --help --version
  elif [[ $words[2] == completion ]]; then
    compadd bash zsh fish
  elif [[ $PREFIX == -* ]]; then
    case $words[2] in
{flags}    esac
  elif [[ $words[CURRENT-1] == --device ]]; then
    compadd cpu cuda
  elif [[ $PREFIX == *=* ]]; then
    compadd -- {values} || {{ compset -P '*='; _files }}
  else
    _files || compadd -S '' -- {keys}
  fi
}}
if [[ $funcstack[1] == _bitflock ]]; then _bitflock; else compdef _bitflock bitflock; fi
)sh";

constexpr std::string_view kFish =
    R"sh(complete -c bitflock -f -n __fish_use_subcommand -a '{commands}'
complete -c bitflock -f -n '__fish_seen_subcommand_from completion' -a 'bash zsh fish'
complete -c bitflock -x -n 'not __fish_use_subcommand' -l device -a 'cpu cuda'
complete -c bitflock -n 'not __fish_use_subcommand; and commandline -ct | string match -qr "^[^=]+\$"' -a '{keys}'
complete -c bitflock -n 'commandline -ct | string match -q "*=*"' -a '{values}'
{flags})sh";

std::string flags_line(const CLI::App& command, const std::string& shell) {
  Words flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back(name);
  }
  if (shell == "fish")
    return fmt::format("complete -c bitflock -n '__fish_seen_subcommand_from {}' -l {}\n",
                       command.get_name(), fmt::join(flags, " -l "));
  return fmt::format(fmt::runtime(shell == "zsh" ? "      {}) compadd -- --{} ;;\n"
                                                 : "      {}) words='--{}' ;;\n"),
                     command.get_name(), fmt::join(flags, " --"));
}

}  // namespace

std::string completion_script(const CLI::App& app, const std::string& shell) {
  Words commands;
  std::string flags;
  for (const CLI::App* command : app.get_subcommands({})) {
    commands.push_back(command->get_name());
    flags += flags_line(*command, shell);
  }
  Words keys;
  Words values;
  for (const SettingSpec& spec : setting_specs()) {
    keys.push_back(fmt::format("{}=", spec.key));
    for (const std::string_view value :
         spec.type == SettingType::boolean ? decltype(spec.choices){"true", "false"} : spec.choices)
      values.push_back(fmt::format("{}={}", spec.key, value));
  }
  const std::map<std::string, std::string_view> scripts = {
      {"bash", kBash}, {"zsh", kZsh}, {"fish", kFish}};
  const auto spaced = [](const Words& words) { return fmt::format("{}", fmt::join(words, " ")); };
  return fmt::format(fmt::runtime(scripts.at(shell)), fmt::arg("commands", spaced(commands)),
                     fmt::arg("flags", flags), fmt::arg("keys", spaced(keys)),
                     fmt::arg("values", spaced(values)));
}

}  // namespace bitflock
