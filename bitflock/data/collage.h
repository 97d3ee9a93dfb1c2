#pragma once

// Augmentation that moves objects with their pixels.

#include "bitflock/data/objects.h"
#include "bitflock/data/preprocess.h"

namespace bitflock {

struct Piece {
  Image image;
  Objects objects;
};

/// One image of this `size`, from one piece or from a mosaic of four. The pieces have the scale at
/// which the model sees them. Objects of which little is left are dropped.
Piece collage(std::vector<Piece> pieces, Size size, const Augmentation& augmentation, Key key);

}  // namespace bitflock
