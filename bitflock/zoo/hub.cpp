#include "bitflock/zoo/hub.h"

#include <unistd.h>

#include <array>
#include <cctype>
#include <cstdio>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/zoo/pretrained.h"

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

}  // namespace

fs::path fetch_weights(const std::string& source) {
  if (!source.starts_with(kHubPrefix)) return source;
  const std::string name = source.substr(kHubPrefix.size());
  const Names parts = split(name, "/");
  if (parts.size() != 2 || !std::ranges::all_of(parts, is_name))
    throw InputError("'{}' must be hf:OWNER/NAME, such as hf:timm/resnet18.a1_in1k", source);
  const fs::path folder =
      fs::path(variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache")) / "bitflock" / name;
  fs::path file = folder / "model.safetensors";
  std::error_code ignored;
  if (fs::exists(file, ignored)) return file;

  make_output_folder(folder);
  const fs::path partial = fmt::format("{}.{}{}", file.string(), ::getpid(), kPartialSuffix);
  const std::string address = fmt::format("{}/{}/resolve/main/model.safetensors",
                                          variable("HF_ENDPOINT", "https://huggingface.co"), name);
  try {
    if (const std::string problem = download(address, partial); !problem.empty()) {
      throw InputError("cannot download {} ({}); fetch {} yourself, and give that file instead",
                       source, problem, address);
    }
    parse_weights(read_file(partial, "weights"), source);  // a proxy's page must not be kept
  } catch (const InputError&) {
    fs::remove(partial, ignored);
    throw;
  }
  fs::rename(partial, file);
  return file;
}

}  // namespace bitflock
