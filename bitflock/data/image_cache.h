#pragma once

#include "bitflock/data/image_source.h"

namespace bitflock {

/// The source, with its whole images as `load` gives them. Those that come first are
/// kept, up to so many bytes: under a random order, replacing them would gain nothing.
std::shared_ptr<const ImageSource> cached(std::shared_ptr<const ImageSource> source,
                                          std::function<Image(std::int64_t)> load,
                                          std::int64_t bytes);

}  // namespace bitflock
