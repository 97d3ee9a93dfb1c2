// A checkpoint's index and parts. Each part is tried as tensors, as a graph and as facts.

#include "bitflock/train/checkpoint.h"

#include "bitflock/base/facts.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/graph/onnx_file.h"
#include "fuzz/harness.h"

namespace bitflock::fuzz {
namespace {

void parse_part(const std::string& bytes) {
  accepts([&] { parse_tensors(bytes); });
  accepts([&] { unpack_graph(bytes, "part"); });
  Facts::difference(Facts(bytes), Facts());
}

}  // namespace

void parse(std::string_view input) {
  // A part may also come alone, since few changes of its length would agree with the index.
  if (!input.starts_with("bitflock checkpoint")) parse_part(std::string(input));
  for (const auto& [name, bytes] : read_checkpoint(written("1.ckpt", input))) parse_part(bytes);
}

}  // namespace bitflock::fuzz
