#pragma once

#include "bitflock/run/workspace.h"

namespace bitflock {

bool names_zoo_codec(const std::string& model);

/// As `Workspace::open`, for a codec. The `file` is empty if a built-in one is yet to be built.
Workspace open_codec(Job job, ModelFile file, bool trains, Inputs& inputs, Progress& progress);

/// Means over whole images, each of which is encoded and decoded. With `timed` also how long that
/// took on one thread, which differs between equal runs.
Metrics score_codec(const Model& model, const Samples& samples, bool timed, Fleet& fleet,
                    Progress& progress);

/// Of one image and its file: bpp, psnr, and ms_ssim if it is large enough for that.
Metrics score_image(const Image& original, const Image& decoded, std::size_t bytes);

/// For each name that `score(image)` gives, the mean over the images that have it.
Metrics mean_over_images(const Samples& samples, const std::function<Metrics(const Image&)>& score,
                         std::string_view activity, Fleet& fleet, Progress& progress);

}  // namespace bitflock
