// An .npy or .npz file, whole and by rows.

#include "bitflock/data/array_file.h"
#include "fuzz/harness.h"

void bitflock::fuzz::parse(std::string_view input) {
  for (const StoredArray& array : StoredArray::all_in(written("arrays.npz", input))) {
    accepts([&] { std::ignore = array.read(); });
    if (!array.sizes().empty()) std::ignore = array.read_row(array.sizes().front() - 1);
  }
}
