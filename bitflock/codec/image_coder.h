#pragma once

#include "bitflock/codec/container.h"
#include "bitflock/codec/latent_coder.h"
#include "bitflock/train/model.h"

namespace bitflock {

/// As [1, 3, height, width], from 0 to 1.
at::Tensor tensor_of(const Image& image);

/// Between images and files. Threads may use it at once. A large image goes through the float
/// layers in tiles, which any `threads` share; that changes no result.
class ImageCoder {
 public:
  ImageCoder(const Model& model, ThreadPool& threads);

  struct Encoded {
    std::string file;
    at::Tensor latents;  // [1, channels, rows, columns]
    at::Tensor rounded;  // as the decoder will have them
  };
  // Of these, an InputError gives only the reason.
  [[nodiscard]] Encoded encode(const Image& image, ThreadPool& threads) const;
  [[nodiscard]] at::Tensor decode(const Container& container) const;

  [[nodiscard]] Image draw(const at::Tensor& rounded, Size size, ThreadPool& threads) const;
  /// What the float model expects each pixel of the latents to cost, as [rows, columns].
  [[nodiscard]] at::Tensor expected_bits(const Encoded& encoded) const;

 private:
  class Part {
   public:
    Part(const Model& model, const Names& inputs, const Names& outputs, ThreadPool& threads);
    Tensors operator()(const Tensors& inputs) const;

   private:
    Names inputs_;
    Executor executor_;
    Parameters parameters_;
  };

  [[nodiscard]] Size latent_size(Size image) const;

  CodecKind kind_;
  CodecCuts cuts_;
  std::string digest_;
  LatentCoder latents_;
  Part analysis_;
  Part hyper_analysis_;
  Part synthesis_;
  Part likelihoods_;
};

}  // namespace bitflock
