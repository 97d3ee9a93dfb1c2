#pragma once

// Detectors that answer each of a set of queries with a box and its scores (Carion and others,
// DETR, 2020; Zhao and others, RT-DETR, 2023).

#include "bitflock/tasks/detect/recognition.h"

namespace bitflock {

/// Whether `detect.head` names such a head.
bool names_queries(const Settings& settings);

/// If the outputs are those of such a head, and show how to read its scores. Fills `detect.head`.
std::optional<Head> head_of_queries(const Evidence& evidence, Settings& settings);

/// The outputs with each query in the place of the teacher's that it is most like. Two queries may
/// trade an object, and RT-DETR orders them by their scores. Other heads' stay as they are.
Tensors matched_outputs(const Head& head, Tensors outputs, const Tensors& teachers);

}  // namespace bitflock
