#include "bitflock/data/npy.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <numeric>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"

namespace bitflock {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
using TypePair = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypePair, 9> kTypes = {{{"<f4", at::kFloat},
                                             {"<f8", at::kDouble},
                                             {"<f2", at::kHalf},
                                             {"<i8", at::kLong},
                                             {"<i4", at::kInt},
                                             {"<i2", at::kShort},
                                             {"|i1", at::kChar},
                                             {"|u1", at::kByte},
                                             {"|b1", at::kBool}}};

// The text of a header's field, between two delimiters.
std::string_view field(std::string_view header, std::string_view key, char opening, char closing) {
  const std::size_t begin = header.find(opening, header.find(':', header.find(key)));
  const std::size_t end = begin == std::string_view::npos ? begin : header.find(closing, begin + 1);
  if (end == std::string_view::npos) throw InputError("its header lacks '{}'", key);
  return header.substr(begin + 1, end - begin - 1);
}

at::Tensor parse(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < 12) throw InputError("it is not a NumPy file");
  const std::size_t length_size = bytes[kMagic.size()] == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, &bytes[kMagic.size() + 2], length_size);
  bytes.remove_prefix(kMagic.size() + 2 + length_size);
  const std::string_view header = bytes.substr(0, length);
  bytes.remove_prefix(header.size());

  const std::string_view type_name = field(header, "descr", '\'', '\'');
  const auto* type = std::ranges::find(kTypes, type_name, &TypePair::first);
  if (type == kTypes.end())
    throw InputError("its type '{}' is not supported; save it as float32", type_name);
  std::vector<std::int64_t> sizes;
  auto expected = static_cast<double>(c10::elementSize(type->second));
  for (const std::string& text : split(field(header, "shape", '(', ')'), ",")) {
    if (text.empty()) continue;
    std::int64_t& size = sizes.emplace_back(0);
    std::from_chars(text.data(), text.data() + text.size(), size);
    if (size <= 0) throw InputError("it is empty, or its shape is damaged");
    expected *= static_cast<double>(size);
  }
  if (expected > static_cast<double>(bytes.size())) throw InputError("the file is truncated");

  const bool column_major = header.find("True") != std::string_view::npos;
  std::vector<std::int64_t> axes(sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (column_major) {
    std::ranges::reverse(sizes);
    std::ranges::reverse(axes);
  }
  const at::Tensor tensor = at::empty(sizes, type->second);
  std::memcpy(tensor.data_ptr(), bytes.data(), tensor.nbytes());
  return tensor.permute(axes).contiguous();
}

}  // namespace

at::Tensor parse_npy(std::string_view bytes, const std::string& name) {
  try {
    return parse(bytes);
  } catch (const InputError& error) {
    throw InputError("cannot read array '{}': {}", name, error.what());
  }
}

std::string serialize_npy(const at::Tensor& tensor) {
  const at::Tensor host = tensor.detach().cpu().contiguous();
  const auto* type = std::ranges::find(kTypes, host.scalar_type(), &TypePair::second);
  if (type == kTypes.end())
    throw InputError("NumPy has no type {}", c10::toString(host.scalar_type()));
  std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", type->first,
                  fmt::join(host.sizes(), ", "), host.dim() == 1 ? "," : "");
  constexpr std::size_t kAlignment = 64;
  header.append(kAlignment - 1 - (kMagic.size() + 4 + header.size()) % kAlignment, ' ') += '\n';
  const std::array<char, 4> version_and_length = {1, 0, static_cast<char>(header.size() % 256),
                                                  static_cast<char>(header.size() / 256)};
  return fmt::format("{}{}{}", kMagic, fmt::join(version_and_length, ""), header)
      .append(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
}

}  // namespace bitflock
