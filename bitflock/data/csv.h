#pragma once

// Tables in text, as scripts and spreadsheets save them.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitflock {

struct CsvRow {
  std::int64_t line;  // from 1
  std::vector<std::string> cells;
};

/// Trimmed, and without their quotes.
std::vector<std::string> cells_in(std::string_view line, std::string_view separators);

/// Cells are separated by tabs, semicolons or commas, whichever most lines have; else a line is
/// one cell. Empty rows, comments and Excel's `sep=` line are left out.
std::vector<CsvRow> rows_in(std::string_view text);

}  // namespace bitflock
