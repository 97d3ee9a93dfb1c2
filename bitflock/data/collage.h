#pragma once

// Augmentation that moves objects with their pixels.

#include "bitflock/data/affine.h"
#include "bitflock/data/preprocess.h"

namespace bitflock {

struct Piece {
  Image image;
  Objects objects;
  Affine to_first_piece;  // in a collage: where its places came from
};

/// One image of this `size`, from one piece or from a mosaic of four. The pieces have the scale at
/// which the model sees them. Objects of which little is left are dropped.
Piece collage(std::vector<Piece> pieces, Size size, const Augmentation& augmentation, Key key);

}  // namespace bitflock
