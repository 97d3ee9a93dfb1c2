#include "bitflock/base/text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <fmt/format.h>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>

namespace bitflock {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return lowered;
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (true) {
    const std::size_t end = text.find_first_of(separators);
    pieces.emplace_back(trimmed(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector cost(from.size() + 1, std::vector<std::size_t>(to.size() + 1));
  for (std::size_t i = 0; i <= from.size(); ++i) {
    for (std::size_t j = 0; j <= to.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

std::string shell_quoted(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+.,:/@=").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

std::string as_utf8(std::string_view text) {
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string decode_text(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  std::string marked(bytes);
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return marked;
  std::string text(2 * marked.size(), '\0');
  char* from = marked.data();
  char* to = text.data();
  std::size_t unread = marked.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  // A broken end stays broken, so that it is refused and not lost.
  return unread == 0 ? text : text + '\xff';
}

std::string composed(std::string_view name) {
  std::string text(name);
  if (std::ranges::all_of(name, [](unsigned char byte) { return byte < 0x80; })) return text;
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> joined(
      utf8proc_NFC(reinterpret_cast<const utf8proc_uint8_t*>(text.c_str())), std::free);
  return joined ? reinterpret_cast<const char*>(joined.get()) : text;
}

std::string indented_by_spaces(std::string_view text, std::size_t tab_width) {
  std::string spaced;
  std::size_t column = 0;
  bool indenting = true;
  for (const char letter : text) {
    const bool expands = indenting && letter == '\t';
    const std::size_t width = expands ? tab_width - column % tab_width : 1;
    spaced.append(width, expands ? ' ' : letter);
    column = letter == '\n' ? 0 : column + width;
    indenting = column == 0 || (indenting && (expands || letter == ' ' || letter == '-'));
  }
  return spaced;
}

std::string text_table(const std::vector<std::vector<std::string>>& rows) {
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const auto size_in = [&](const std::vector<std::string>& any) { return any[i].size(); };
      text +=
          fmt::format("{:<{}}", row[i],
                      i + 1 < row.size() ? size_in(std::ranges::max(rows, {}, size_in)) + 2 : 0);
    }
    text += '\n';
  }
  return text + '\n';
}

std::string clock_time(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::optional<double> number_in(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value))
    return std::nullopt;
  return value;
}

std::optional<std::int64_t> whole_number_in(std::string_view text) {
  constexpr double kExactBelow = 9e15;
  const std::optional<double> value = number_in(text);
  if (!value || *value != std::floor(*value) || std::abs(*value) > kExactBelow) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

}  // namespace bitflock
