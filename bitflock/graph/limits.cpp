#include "bitflock/graph/limits.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx-ml.pb.h>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::internal::WireFormatLite;

// Nodes, names, attributes, tensors and all else that the parser makes an object of.
constexpr std::int64_t kMostParts = 20 * kMostNodes;
constexpr int kDeepestMessage = 100;  // protobuf parses no deeper

class PartCounter {
 public:
  void count(std::string_view bytes, const Descriptor& type, int graphs, int depth) {
    if (&type == onnx::NodeProto::descriptor() && ++nodes_ > kMostNodes)
      throw InputError("it has more nodes than the limit of {}", kMostNodes);
    if (&type == onnx::GraphProto::descriptor() && graphs++ > kDeepestBody)
      throw InputError("its subgraphs are nested deeper than the limit of {}", kDeepestBody);
    google::protobuf::io::CodedInputStream stream(
        reinterpret_cast<const std::uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
    for (std::uint32_t tag = stream.ReadTag(); tag != 0; tag = stream.ReadTag()) {
      if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
        if (!WireFormatLite::SkipField(&stream, tag)) return;
        continue;
      }
      if (++parts_ > kMostParts)
        throw InputError("it has more tensors, names and attributes than the limit of {}",
                         kMostParts);
      int size = 0;
      if (!stream.ReadVarintSizeAsInt(&size) || !stream.Skip(size)) return;
      const auto* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      if (field != nullptr && field->message_type() != nullptr && depth < kDeepestMessage)
        count(bytes.substr(stream.CurrentPosition() - size, size), *field->message_type(), graphs,
              depth + 1);
    }
  }

 private:
  std::int64_t nodes_ = 0;
  std::int64_t parts_ = 0;
};

}  // namespace

void require_few_parts(std::string_view model) {
  PartCounter().count(model, *onnx::ModelProto::descriptor(), 0, 0);
}

}  // namespace bitflock
