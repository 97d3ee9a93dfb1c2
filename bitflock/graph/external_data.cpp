#include "bitflock/graph/external_data.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <vector>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

using onnx::TensorProto;

constexpr std::string_view kKind = "the model's external data";

struct Extent {
  fs::path file;
  std::uint64_t offset;
  std::uint64_t length;
};

void find_external(onnx::GraphProto& graph, std::vector<TensorProto*>& found) {
  const auto note = [&](TensorProto& tensor) {
    if (tensor.data_location() == TensorProto::EXTERNAL) found.push_back(&tensor);
  };
  std::ranges::for_each(*graph.mutable_initializer(), note);
  for (auto& node : *graph.mutable_node()) {
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) note(*attribute.mutable_t());
      if (attribute.has_g()) find_external(*attribute.mutable_g(), found);
    }
  }
}

std::uint64_t parse_size(const std::string& text, const std::string& tensor) {
  std::uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) {
    throw InputError("the external data of '{}' has a bad offset or length '{}'", tensor, text);
  }
  return value;
}

bool lies_in(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// A download cache links both the model and its data to one other folder, so that counts too.
bool lies_with(const fs::path& file, const fs::path& model) {
  std::error_code missing;  // reading it will say so
  const fs::path target = fs::canonical(file, missing);
  return missing || lies_in(target, fs::canonical(fs::absolute(model).parent_path())) ||
         lies_in(target, fs::canonical(model).parent_path());
}

Extent extent_of(const TensorProto& tensor, const fs::path& model) {
  fs::path location;
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> length;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = fs::path(entry.value()).lexically_normal();
    if (entry.key() == "offset") offset = parse_size(entry.value(), tensor.name());
    if (entry.key() == "length") length = parse_size(entry.value(), tensor.name());
  }
  if (location.empty() || location.is_absolute() || *location.begin() == ".." ||
      location.native().find('\0') != std::string::npos)
    throw InputError("the external data of '{}' must lie in the model's folder, not at '{}'",
                     tensor.name(), location.string());
  const fs::path file = model.parent_path() / location;
  if (!lies_with(file, model))
    throw InputError(
        "the external data of '{}' must lie in the model's folder, but '{}' links out of it; copy "
        "it there",
        tensor.name(), location.string());
  const std::uint64_t size = size_of_file(file, kKind);
  return {file, offset, length.value_or(size - std::min(offset, size))};
}

}  // namespace

bool move_external_data_inside(onnx::ModelProto& model, const fs::path& path) {
  std::vector<TensorProto*> tensors;
  find_external(*model.mutable_graph(), tensors);
  if (tensors.empty()) return false;
  std::vector<Extent> extents;
  // The entries that say where a tensor lies take more bytes than the header of its data will.
  std::uint64_t total = model.ByteSizeLong();
  for (const TensorProto* tensor : tensors) {
    total += std::min(extents.emplace_back(extent_of(*tensor, path)).length, kMaxFileBytes);
    if (total > kMaxFileBytes)
      throw InputError("model '{}' with its external data is larger than the limit of 2 GiB",
                       path.string());
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [file, offset, length] = extents[i];
    tensors[i]->set_raw_data(read_file_part(file, kKind, offset, length));
    tensors[i]->clear_external_data();
    tensors[i]->clear_data_location();
  }
  return true;
}

}  // namespace bitflock
