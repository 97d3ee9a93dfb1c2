#pragma once

#include "bitflock/base/progress.h"
#include "bitflock/base/settings.h"
#include "bitflock/data/file_list.h"

namespace bitflock {

/// Where images have over 8 bits and `data.white` is not set: finds what is white from a sample of
/// them and says so, or asks for the setting. It is filled only if the files would not be read so
/// without it. Of 8-bit PNG and TIFF files only the header is read, and of others nothing.
void settle_white(const FileList& images, Settings& settings, Progress& progress);

}  // namespace bitflock
