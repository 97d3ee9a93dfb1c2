#include "bitflock/zoo/hub.h"

#include <unistd.h>

#include <array>
#include <cctype>
#include <cstdio>

#include "bitflock/base/activity.h"
#include "bitflock/base/text.h"
#include "bitflock/zoo/config_file.h"
#include "bitflock/zoo/stated_network.h"

namespace bitflock {
namespace {

std::string variable(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : otherwise;
}

bool is_name(const std::string& part) {
  return !part.empty() && part[0] != '.' && std::ranges::all_of(part, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  });
}

constexpr std::string_view kNotFound = "the server answers 404";

// By the curl program, whose library would slow every command's start. Returns what went wrong.
std::string download(const std::string& address, const fs::path& file) {
  const UsingFile use("downloading", address);
  const std::string command = fmt::format(
      "curl --fail --location --silent --show-error --connect-timeout 20 --speed-time 60 "
      "--output {} --url {} 2>&1",
      shell_quoted(file.native()), shell_quoted(address));
  std::FILE* output = ::popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): quoted
  if (output == nullptr) return "curl cannot be started";
  std::array<char, 512> text{};
  const std::string said(trimmed({text.data(), std::fread(text.data(), 1, text.size(), output)}));
  if (::pclose(output) == 0) return "";
  const std::string line = said.substr(0, said.find('\n'));
  if (line.starts_with("curl: (22)")) return "the server answers " + split(line, " ").back();
  return line.empty() ? "curl failed" : line;
}

// Puts one file of a repository into the cache, if `check` accepts it: a proxy's page must not be
// kept. Returns what went wrong.
template <class Check>
std::string keep(const std::string& address, const fs::path& file, Check check) {
  const fs::path partial = fmt::format("{}.{}{}", file.string(), ::getpid(), kPartialSuffix);
  std::string problem = download(address, partial);
  try {
    if (problem.empty()) check(read_file(partial, "download"));
  } catch (const InputError& error) {
    problem = error.what();
  }
  std::error_code ignored;
  if (problem.empty()) fs::rename(partial, file);
  fs::remove(partial, ignored);
  return problem;
}

// An empty folder notes that the repository lacks the file, so that it is asked for only once.
std::string keep_config(const std::string& address, const fs::path& file, bool afresh) {
  const fs::path absent = file.string() + ".absent";
  std::error_code ignored;
  if (!afresh && (fs::exists(file, ignored) || fs::exists(absent, ignored))) return "";
  std::string problem = keep(address, file, [](const std::string& text) {
    if (!trimmed(decode_text(text)).starts_with('{')) throw InputError("the answer is not JSON");
  });
  if (problem != kNotFound) return problem;
  fs::remove(file, ignored);
  fs::create_directory(absent, ignored);
  return "";
}

}  // namespace

fs::path locate_weights(const std::string& source) {
  if (!source.starts_with(kHubPrefix)) return source;
  const std::string name = source.substr(kHubPrefix.size());
  const Names parts = split(name, "/");
  if (parts.size() != 2 || !std::ranges::all_of(parts, is_name))
    throw InputError("'{}' must be hf:OWNER/NAME, such as hf:timm/resnet18.a1_in1k", source);
  const fs::path folder =
      fs::path(variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache")) / "bitflock" / name;
  fs::path file = folder / "model.safetensors";
  const std::string remote =
      fmt::format("{}/{}/resolve/main/", variable("HF_ENDPOINT", "https://huggingface.co"), name);
  std::error_code ignored;
  const bool cached = fs::exists(file, ignored);
  if (!cached) make_output_folder(folder);

  // The weights come last, so that they are never cached without their configs. Those that were
  // put there otherwise must work without a network.
  std::string problem;
  for (const std::string_view config : {kModelConfig, kPreprocessorConfig}) {
    if (problem.empty())
      problem = keep_config(remote + std::string(config), folder / config, !cached);
  }
  if (cached) return file;
  if (problem.empty()) {
    problem = keep(remote + "model.safetensors", file,
                   [](const std::string& bytes) { parse_tensor_file(bytes); });
  }
  if (problem.empty()) return file;
  throw InputError(
      "cannot download {} ({}); fetch {}model.safetensors and the config.json beside it yourself, "
      "and give that file instead",
      source, problem, remote);
}

fs::path fetch_weights(const std::string& source) {
  fs::path file = locate_weights(source);
  require_plain_by_config(file, source);
  return file;
}

}  // namespace bitflock
