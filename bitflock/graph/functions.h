#pragma once

#include <onnx-ml.pb.h>

namespace bitflock {

/// Replaces each call of a function that the file defines by the function's nodes. An InputError
/// gives only the reason.
void inline_functions(onnx::ModelProto& model);

}  // namespace bitflock
