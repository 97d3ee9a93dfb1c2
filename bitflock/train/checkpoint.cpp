#include "bitflock/train/checkpoint.h"

#include "bitflock/base/digest.h"
#include "bitflock/base/nesting.h"
#include "bitflock/base/whole_json.h"

namespace bitflock {
namespace {

constexpr int kFormat = 1;
constexpr std::string_view kKind = "checkpoint";
constexpr std::uint64_t kLongestHead = 1U << 20U;

std::string head_for(const std::string& index) {
  return fmt::format("bitflock checkpoint {}\n{}\n", digest(index), index);
}

}  // namespace

void write_checkpoint(const fs::path& path, const State& state) {
  nlohmann::json index = {{"format", kFormat}, {"parts", nlohmann::json::array()}};
  std::vector<std::string_view> pieces(1);
  for (const auto& [name, bytes] : state) {
    index["parts"].push_back({{"name", name}, {"size", bytes.size()}, {"digest", digest(bytes)}});
    pieces.emplace_back(bytes);
  }
  const std::string head = head_for(index.dump());
  pieces.front() = head;
  write_file_in_pieces(path, pieces);
}

State read_checkpoint(const fs::path& path) {
  const std::uint64_t file_size = size_of_file(path, kKind);
  const std::string start = read_file_part(path, kKind, 0, std::min(file_size, kLongestHead));
  const std::size_t second_line = start.find('\n') + 1;
  const std::string listed = start.substr(second_line, start.find('\n', second_line) - second_line);
  const std::string head = head_for(listed);
  if (!start.starts_with(head)) throw DamagedCheckpoint(path, "its index fails the checksum");
  if (line_of_too_many_brackets(listed)) throw DamagedCheckpoint(path, kNestedTooDeeply);
  try {
    const auto index = parse_whole_json(listed);
    if (index.at("format") != kFormat)
      throw InputError("checkpoint '{}' has format {}; upgrade bitflock to open it", path.string(),
                       index.at("format").dump());
    State state;
    std::uint64_t offset = head.size();
    for (const auto& part : index.at("parts")) {
      const auto name = part.at("name").get<std::string>();
      const auto size = part.at("size").get<std::uint64_t>();
      if (size > file_size - offset) throw DamagedCheckpoint(path, "it is cut short");
      state[name] = read_file_part(path, kKind, offset, size);
      if (digest(state[name]) != part.at("digest").get<std::string>())
        throw DamagedCheckpoint(path, fmt::format("its part '{}' fails the checksum", name));
      offset += size;
    }
    if (offset != file_size) throw DamagedCheckpoint(path, "it is too long");
    return state;
  } catch (const nlohmann::json::exception&) {
    throw DamagedCheckpoint(path, "its index cannot be read");
  }
}

}  // namespace bitflock
