#pragma once

// The parts of a self-contained HTML page. All text that they are given stays text.

#include "bitflock/base/json.h"
#include "bitflock/data/image.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

std::string escaped(std::string_view text);

std::string html_page(std::string_view title, std::string_view body);
std::string html_element(std::string_view tag, std::string_view text);
/// Nothing if there is no `body`, which is HTML.
std::string html_section(std::string_view heading, std::string_view about, std::string_view body);
/// Folded away.
std::string html_details(std::string_view heading, std::string_view body);
/// The first row is the head. Nothing if it is the only one.
std::string html_table(const std::vector<Names>& rows);

/// As findings.json keeps it. A `lossless` one is a PNG file, else a JPEG.
Json stored_picture(const Image& image, std::string_view caption, bool lossless);
std::string html_picture(const Json& stored);

}  // namespace bitflock
