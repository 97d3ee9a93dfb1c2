#pragma once

#include "bitflock/codec/image_coder.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"
#include "bitflock/run/prediction_folder.h"

namespace bitflock {

/// The image in gray, tinted by what each place costs: from blue for nothing to yellow for the
/// most.
Image picture_of_bits(const Image& image, const at::Tensor& bits);

/// Writes each image's reconstruction and its picture of bits, and predictions.json.
std::string predict_codec(const Job& job, const Model& model, const Names& files,
                          PredictionFolder& out, Fleet& fleet, Progress& progress);

}  // namespace bitflock
