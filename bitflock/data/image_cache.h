#pragma once

#include "bitflock/data/samples.h"

namespace bitflock {

/// The source's images, each perhaps reduced to no less than `least`. Those that come first are
/// kept, up to so many bytes: under a random order, replacing them would gain nothing.
std::shared_ptr<const ImageSource> reduced_and_cached(std::shared_ptr<const ImageSource> source,
                                                      Size least, std::int64_t bytes);

}  // namespace bitflock
