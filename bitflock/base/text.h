#pragma once

#include <cstddef>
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

/// Text with every byte that is not part of valid UTF-8 read as Latin-1.
std::string as_utf8(std::string_view text);

/// The UTF-8 text of a file that was saved as UTF-8, as UTF-16 with a byte-order mark, or as
/// Latin-1.
std::string decode_text(std::string_view bytes);

/// A name as UTF-8 with its accents joined to their letters. macOS keeps them apart in file names.
std::string composed(std::string_view name);

/// The text with the tabs that indent its lines turned into spaces, which YAML insists on.
std::string indented_by_spaces(std::string_view text, std::size_t tab_width = 4);

}  // namespace bitflock
