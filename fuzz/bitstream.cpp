// A coded image, and perhaps the tables of its codec. The model's digest in the stream picks one of
// the four kinds of codec.

#include "bitflock/codec/container.h"
#include "bitflock/codec/latent_coder.h"
#include "bitflock/zoo/codecs.h"
#include "fuzz/harness.h"

namespace bitflock::fuzz {
namespace {

// A larger image only takes longer.
constexpr std::int64_t kMostLatents = 1024;

struct Codec {
  explicit Codec(CodecKind kind)
      : graph(with_tables(build_codec(kind, {4, 4}, Key(0)))), coder(graph) {}
  Graph graph;
  LatentCoder coder;
};

LatentCoder with_other_tables(Graph graph, std::string_view tables) {
  graph.metadata[kTablesKey] = tables;
  return LatentCoder(graph);
}

}  // namespace

void parse(std::string_view input) {
  static const std::array codecs = {Codec(CodecKind::factorized), Codec(CodecKind::hyperprior),
                                    Codec(CodecKind::mean), Codec(CodecKind::context)};
  const std::vector<std::string_view> parts = parts_of(input, 2);
  const Container container = Container::parse(parts[0]);
  const Codec& codec = codecs[container.model.back() % codecs.size()];
  const std::int64_t multiple = side_multiple(codec_kind(codec.graph));
  const auto latents = [&](std::int64_t side) {
    return (side + multiple - 1) / multiple * multiple / kLatentStride;
  };
  const Size size{latents(container.size.height), latents(container.size.width)};
  if (size.height * size.width > kMostLatents) return;
  std::optional<LatentCoder> other;
  if (!parts[1].empty()) other = with_other_tables(codec.graph, parts[1]);
  std::ignore = (other ? *other : codec.coder).decode(container.payload, size.height, size.width);
}

}  // namespace bitflock::fuzz
