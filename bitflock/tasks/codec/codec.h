#pragma once

#include "bitflock/tasks/handler.h"

namespace bitflock {

/// Bits for each pixel, and so much of the distortion: by MS-SSIM, or else by the squared error.
std::unique_ptr<Task> codec_task(double lambda, bool by_ssim);

/// Means over whole images, each of which is encoded and decoded.
Metrics score_codec(const ScoreRequest& request);
/// Of one image and its file: bpp, psnr, and ms_ssim if it is large enough for that.
Metrics score_image(const Image& original, const Image& decoded, std::size_t bytes);
/// For each name that `score(image)` gives, the mean over the images that have it.
Metrics mean_over_images(const Samples& samples, const std::function<Metrics(const Image&)>& score,
                         std::string_view activity, Fleet& fleet, Progress& progress);

/// Writes each image's reconstruction and its picture of bits.
std::string predict_codec(const PredictRequest& request);
Illustrations illustrate_codec(const IllustrateRequest& request);

/// The image in gray, tinted by what each place costs: blue for nothing, yellow for the most.
Image picture_of_bits(const Image& image, const at::Tensor& bits);

/// Does the work, and puts the file's name into any complaint.
template <class Work>
auto naming(std::string_view verb, const std::string& file, Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("cannot {} '{}': {}", verb, file, error.what());
  }
}

}  // namespace bitflock
