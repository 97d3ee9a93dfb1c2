#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitflock {

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);

/// The trimmed pieces between any of the separators; empty pieces are kept.
std::vector<std::string> split(std::string_view text, std::string_view separators);

/// Insertions, deletions, replacements and swaps of neighbours that turn one text into the other.
std::size_t edit_distance(std::string_view from, std::string_view to);

/// One word of a shell's command line that stands for exactly this text.
std::string shell_quoted(std::string_view text);

/// For showing a file's name, which may be any bytes: what is not UTF-8 becomes U+FFFD.
std::string as_utf8(std::string_view text);

/// A file's bytes without their byte-order mark, and as UTF-8 if that mark is UTF-16's.
std::string decode_text(std::string_view bytes);

/// A name with its accents joined to their letters. macOS keeps them apart in file names. One that
/// is not UTF-8 stays as it is.
std::string composed(std::string_view name);

/// The text with the tabs that indent its lines turned into spaces, which YAML insists on.
std::string indented_by_spaces(std::string_view text, std::size_t tab_width = 4);

/// In columns, and followed by an empty line.
std::string text_table(const std::vector<std::vector<std::string>>& rows);

/// Such as "3:07" or "1:02:30".
std::string clock_time(double seconds);

/// The finite number that is all of the text.
std::optional<double> number_in(std::string_view text);
/// The same if it is whole, however it is spelled.
std::optional<std::int64_t> whole_number_in(std::string_view text);

}  // namespace bitflock
