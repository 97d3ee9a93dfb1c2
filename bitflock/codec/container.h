#pragma once

// A coded image's file. docs/codecs.md has its layout.

#include "bitflock/data/image.h"

namespace bitflock {

struct Container {
  static constexpr std::size_t kHeaderBytes = 20;

  Size size;
  std::string model;  // its digest
  std::string_view payload;

  /// An InputError gives only the reason.
  static Container parse(std::string_view bytes);
  [[nodiscard]] std::string bytes() const;
};

/// Refuses a size that a container cannot have.
void require_codable(Size size);

}  // namespace bitflock
