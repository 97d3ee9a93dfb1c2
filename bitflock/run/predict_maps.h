#pragma once

#include "bitflock/base/files.h"
#include "bitflock/run/prediction_folder.h"
#include "bitflock/run/subject.h"

namespace bitflock {

/// The head's `result` laid over an RGB image of its size, or the picture that it is.
Image picture_of_map(const DenseHead& head, const at::Tensor& result, Image image, bool is_bgr);

/// Writes each head's map of each image, and an overlay of it. Returns what to print.
std::string predict_maps(const Subject& subject, const Settings& settings, const Names& files,
                         PredictionFolder& out, Fleet& fleet, Progress& progress);

}  // namespace bitflock
