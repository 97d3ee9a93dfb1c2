#include "bitflock/targets/litert/schema.h"

#include <flatbuffers/flatbuffers.h>

#include <ranges>
#include <set>

namespace bitflock::litert {
namespace {

using Offset = flatbuffers::Offset<void>;
using Offsets = std::vector<Offset>;
/// A table's fields, by their numbers.
using Fields = std::map<int, std::variant<Flag, std::int32_t, float, Offset>>;

std::vector<std::int32_t> narrowed(const Ints& values) { return {values.begin(), values.end()}; }

class Serializer {
 public:
  Serializer(const Subgraph& subgraph, const Ids& kept) : subgraph_(subgraph) {
    builder_.ForceDefaults(true);
    std::set<Id> needed(kept.begin(), kept.end());
    needed.insert(subgraph.inputs.begin(), subgraph.inputs.end());
    needed.insert(subgraph.outputs.begin(), subgraph.outputs.end());
    for (const Operation& operation : subgraph.operations | std::views::reverse) {
      if (std::ranges::none_of(operation.outputs, [&](Id id) { return needed.contains(id); }))
        continue;
      needed.insert(operation.inputs.begin(), operation.inputs.end());
      needed.insert(operation.outputs.begin(), operation.outputs.end());
      operations_.push_back(&operation);
    }
    std::ranges::reverse(operations_);
    for (const Id id : needed) numbers_.emplace(id, static_cast<Id>(numbers_.size()));
  }

  std::string run() {
    constexpr std::int32_t kSchemaVersion = 3;
    buffers_.push_back(table({}));  // for all that is no constant
    Offsets tensors;
    for (const auto& [id, number] : numbers_) tensors.push_back(tensor(subgraph_.tensors[id]));
    Offsets operators;
    for (const Operation* own : operations_) operators.push_back(operation(*own));
    const Offset subgraph = table({{0, list(tensors)},
                                   {1, numbered(subgraph_.inputs)},
                                   {2, numbered(subgraph_.outputs)},
                                   {3, list(operators)},
                                   {4, text("main")}});
    const Offset signature = table({{0, ports(subgraph_.inputs)},
                                    {1, ports(subgraph_.outputs)},
                                    {2, text("serving_default")}});
    builder_.Finish(table({{0, kSchemaVersion},
                           {1, list(codes_)},
                           {2, list(Offsets{subgraph})},
                           {3, text("bitflock")},
                           {4, list(buffers_)},
                           {7, list(Offsets{signature})}}),
                    "TFL3");
    return {reinterpret_cast<const char*>(builder_.GetBufferPointer()), builder_.GetSize()};
  }

 private:
  template <class T>
  Offset list(const std::vector<T>& values) {
    return builder_.CreateVector(values).Union();
  }
  Offset text(const std::string& value) { return builder_.CreateSharedString(value).Union(); }

  Offset table(const Fields& fields) {
    const flatbuffers::uoffset_t start = builder_.StartTable();
    for (const auto& [number, field] : fields) {
      const flatbuffers::voffset_t place = flatbuffers::FieldIndexToOffset(number);
      std::visit(
          [&]<class T>(T value) {
            if constexpr (std::is_same_v<T, Offset>) {
              builder_.AddOffset(place, value);
            } else {
              builder_.AddElement<T>(place, value, 0);
            }
          },
          field);
    }
    return builder_.EndTable(start);
  }

  Offset numbered(Ids ids) {
    for (Id& id : ids) id = numbers_.at(id);
    return list(ids);
  }

  Offset ports(const Ids& ids) {
    Offsets entries;
    for (const Id id : ids)
      entries.push_back(table({{0, text(subgraph_.tensors[id].name)}, {1, numbers_.at(id)}}));
    return list(entries);
  }

  std::int32_t buffer(const at::Tensor& data) {
    constexpr std::size_t kAlignment = 16;  // kernels read the weights where they lie
    const at::Tensor own = data.contiguous();
    builder_.ForceVectorAlignment(own.nbytes(), 1, kAlignment);
    const auto* bytes = static_cast<const std::uint8_t*>(own.const_data_ptr());
    buffers_.push_back(table({{0, builder_.CreateVector(bytes, own.nbytes()).Union()}}));
    return static_cast<std::int32_t>(buffers_.size()) - 1;
  }

  Offset tensor(const Tensor& own) {
    Fields fields = {{0, list(narrowed(own.shape))},
                     {1, type_number(own.type)},
                     {2, own.data.defined() ? buffer(own.data) : 0},
                     {3, text(own.name)}};
    if (own.scales.empty()) return table(fields);
    // A zero point takes 8 bytes for each channel, so equal lists are stored once.
    Offset& zero_points = zero_points_[{own.scales.size(), own.zero_point}];
    if (zero_points.IsNull()) zero_points = list(Ints(own.scales.size(), own.zero_point));
    fields[4] = table({{2, list(own.scales)}, {3, zero_points}, {6, own.axis}});
    return table(fields);
  }

  std::int32_t code_of(const Builtin& builtin) {
    constexpr std::int32_t kLastShortCode = 127;
    const auto [known, is_new] =
        builtins_.try_emplace(builtin, static_cast<std::int32_t>(codes_.size()));
    if (is_new)
      codes_.push_back(table({{0, static_cast<Flag>(std::min(builtin.code, kLastShortCode))},
                              {2, builtin.version},
                              {3, builtin.code}}));
    return known->second;
  }

  Offset operation(const Operation& own) {
    Fields fields = {
        {0, code_of(own.builtin)}, {1, numbered(own.inputs)}, {2, numbered(own.outputs)}};
    if (own.builtin.options == 0) return table(fields);
    Fields options;
    for (int number = 0; const auto& option : own.options) {
      std::visit(
          [&]<class T>(T value) {
            using Stored = std::conditional_t<std::is_same_v<T, std::int64_t>, std::int32_t, T>;
            options[number++] = static_cast<Stored>(value);
          },
          option);
    }
    fields[3] = static_cast<Flag>(own.builtin.options);
    fields[4] = table(options);
    return table(fields);
  }

  const Subgraph& subgraph_;
  std::vector<const Operation*> operations_;
  std::map<Id, Id> numbers_;  // in the file
  flatbuffers::FlatBufferBuilder builder_;
  Offsets buffers_;
  Offsets codes_;
  std::map<Builtin, std::int32_t> builtins_;
  std::map<std::pair<std::size_t, std::int64_t>, Offset> zero_points_;
};

}  // namespace

Flag type_number(at::ScalarType type) {
  static const std::map<at::ScalarType, Flag> numbers = {
      {at::kFloat, 0}, {at::kInt, 2},   {at::kByte, 3}, {at::kLong, 4},
      {at::kBool, 6},  {at::kShort, 7}, {at::kChar, 9}};
  if (!numbers.contains(type))
    throw InputError("quant.target=litert cannot write tensors of type {}", c10::toString(type));
  return numbers.at(type);
}

std::string serialize(const Subgraph& subgraph, const Ids& kept) {
  return Serializer(subgraph, kept).run();
}

}  // namespace bitflock::litert
