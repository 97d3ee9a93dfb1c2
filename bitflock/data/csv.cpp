#include "bitflock/data/csv.h"

#include <algorithm>
#include <span>

#include "bitflock/base/text.h"

namespace bitflock {
namespace {

std::string separator_of(std::span<const std::string> lines) {
  constexpr std::size_t kLooks = 100;
  lines = lines.first(std::min(kLooks, lines.size()));
  std::string best;
  std::int64_t most = (std::ssize(lines) - std::ranges::count(lines, "")) / 2;
  for (const char* separator : {"\t", ";", ","}) {
    const std::int64_t count = std::ranges::count_if(
        lines, [&](const std::string& line) { return cells_in(line, separator).size() > 1; });
    if (count <= most) continue;
    best = separator;
    most = count;
  }
  return best;
}

}  // namespace

std::vector<std::string> cells_in(std::string_view line, std::string_view separators) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (quoted && line.substr(at, 2) == "\"\"") {
      cells.back() += line[++at];
    } else if (line[at] == '"') {
      quoted = !quoted;
    } else if (!quoted && separators.find(line[at]) != std::string_view::npos) {
      cells.emplace_back();
    } else {
      cells.back() += line[at];
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  return cells;
}

std::vector<CsvRow> rows_in(std::string_view text) {
  // Not by `split`, which would trim away an empty first or last cell between tabs.
  const char end = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  std::vector<std::string> lines;
  for (std::size_t at = 0, next = 0; at < text.size(); at = next + 1) {
    next = std::min(text.find(end, at), text.size());
    const std::string_view line = text.substr(at, next - at);
    lines.emplace_back(trimmed(line).empty() || line.starts_with('#') ? "" : line);
  }
  std::string separator = separator_of(lines);
  if (!lines.empty() && lower_case(cells_in(lines[0], "")[0]).starts_with("sep=")) {
    separator = lines[0].substr(lines[0].find('=') + 1, 1);
    lines[0].clear();
  }
  std::vector<CsvRow> rows;
  for (std::int64_t index = 0; index < std::ssize(lines); ++index) {
    CsvRow row{index + 1, cells_in(lines[index], separator)};
    if (std::ranges::count(row.cells, "") < std::ssize(row.cells)) rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace bitflock
