// An IDX file, plain or gzipped, as labels and as images.

#include "bitflock/data/idx.h"

#include "fuzz/harness.h"

void bitflock::fuzz::parse(std::string_view input) {
  const fs::path file = written("data-idx-ubyte", input);
  accepts([&] { read_idx_labels(file); });
  const auto images = idx_images(file);
  for (const std::int64_t index : {std::int64_t{0}, images->size() - 1})
    std::ignore = images->load(index);
}
