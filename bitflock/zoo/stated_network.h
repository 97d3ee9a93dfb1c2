#pragma once

// Tensors do not show a network's strides, pools or activations. These refuse weights that are said
// to belong to another network than the one that the zoo would build for them.

#include "bitflock/zoo/tensor_files.h"

namespace bitflock {

/// Goes by the config.json beside the file; if that names no network, by the file's name.
void require_plain_by_config(const fs::path& file, const std::string& source);

/// Goes by a safetensors file's metadata, or what a checkpoint holds beside its tensors.
void require_plain_by_notes(const Notes& notes, const std::string& source);

/// Goes by the layers of a saved module, which lie below `prefix` in the notes.
void require_plain_layers(const Notes& notes, const std::string& prefix, bool is_mobilenet,
                          const std::string& source);

/// Whether a layer or tensor, by torchvision's or timm's name, lies in front of the last layer.
bool is_encoder_layer(std::string_view name);

[[noreturn]] void refuse_network(const std::string& source, const std::string& evidence);

}  // namespace bitflock
