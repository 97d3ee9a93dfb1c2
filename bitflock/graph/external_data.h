#pragma once

// Tensors that an ONNX file keeps in other files.

#include <onnx-ml.pb.h>

#include "bitflock/base/files.h"

namespace bitflock {

/// Returns whether the model, which lies at `path`, had any. Nothing is read until all are known to
/// lie in its folder and to fit one file with it.
bool move_external_data_inside(onnx::ModelProto& model, const fs::path& path);

}  // namespace bitflock
