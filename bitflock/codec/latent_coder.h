#pragma once

#include <functional>

#include "bitflock/codec/integer_layer.h"
#include "bitflock/codec/layout.h"
#include "bitflock/codec/tables.h"

namespace bitflock {

/// Between latents and bytes, in integers alone. Threads may use it at once.
class LatentCoder {
 public:
  explicit LatentCoder(const Graph& graph);

  struct Coded {
    std::string bytes;
    FixedMap rounded;  // as the decoder will have them
  };
  /// Without a hyperprior there are no `hyperlatents`.
  [[nodiscard]] Coded encode(const FixedMap& latents, const FixedMap& hyperlatents) const;
  /// So many latents. An InputError gives only the reason.
  [[nodiscard]] FixedMap decode(std::string_view bytes, std::int64_t height,
                                std::int64_t width) const;

 private:
  /// Writes or reads the symbol of a value: its rounded distance from the `centre`.
  using Exchange = std::function<std::int32_t(bool is_hyperlatent, std::int64_t index,
                                              std::int32_t centre, const Table&)>;

  [[nodiscard]] FixedMap code(std::int64_t height, std::int64_t width,
                              const Exchange& exchange) const;
  [[nodiscard]] FixedMap code_by_channel(std::int64_t height, std::int64_t width,
                                         const Exchange& exchange) const;
  void code_pixel(Pixel pixel, std::span<const std::int32_t> parameters, FixedMap& latents,
                  const Exchange& exchange) const;
  [[nodiscard]] FixedMap with_context(const FixedMap& prior, const FixedMap& latents,
                                      std::span<const Pixel> pixels) const;

  CodecKind kind_;
  Tables tables_;
  std::vector<IntegerLayer> hyper_decoder_;
  std::vector<IntegerFilters> context_;  // one, if any
  std::vector<IntegerLayer> merging_;
};

}  // namespace bitflock
