#pragma once

// Masks of objects, run-length encoded.

#include "bitflock/data/objects.h"

namespace bitflock {

/// The very pixels that COCO's tools take the outline to cover.
Runs runs_of(const std::vector<Polygon>& outline, Size image);
/// Rectangles that cover just those pixels.
std::vector<Polygon> outline_of(const Runs& runs, Size image);
/// The edge of the largest connected part, without its holes.
Polygon contour_of(const Runs& runs, Size image);

std::int64_t pixels_in(const Runs& runs);
std::int64_t pixels_in_both(const Runs& a, const Runs& b);

// COCO gives the lengths of gaps and runs in turn, as numbers or as a compressed text. An
// InputError gives only the problem.

Runs runs_from_counts(const std::vector<std::int64_t>& counts, Size image);
std::vector<std::int64_t> counts_in(std::string_view text);
std::string counts_text(const Runs& runs, Size image);

}  // namespace bitflock
