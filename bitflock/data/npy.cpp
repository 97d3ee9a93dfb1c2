#include "bitflock/data/npy.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/graph/limits.h"

namespace bitflock {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint32_t kLongestHeader = 1U << 20U;
// Far above any disk, and far below an overflow.
constexpr double kMostBytes = 1e18;
using TypePair = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypePair, 10> kTypes = {{{"<f4", at::kFloat},
                                              {"<f8", at::kDouble},
                                              {"<f2", at::kHalf},
                                              {"<i8", at::kLong},
                                              {"<i4", at::kInt},
                                              {"<i2", at::kShort},
                                              {"<u2", at::kUInt16},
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

}  // namespace

std::size_t NpyHeader::size_from(std::string_view start) {
  if (!start.starts_with(kMagic) || start.size() < kStartSize)
    throw InputError("it is not a NumPy file");
  const std::size_t length_size = start[kMagic.size()] == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, &start[kMagic.size() + 2], length_size);
  if (length > kLongestHeader) throw InputError("its header is longer than the limit of 1 MiB");
  return kMagic.size() + 2 + length_size + length;
}

NpyHeader NpyHeader::parse(std::string_view text, std::uint64_t file_size) {
  NpyHeader header{.offset = text.size(),
                   .column_major = text.find("True") != std::string_view::npos};
  std::string type_name(field(text, "descr", '\'', '\''));
  header.big_endian = type_name.starts_with('>');
  if (header.big_endian) type_name[0] = '<';
  const auto* type = std::ranges::find(kTypes, type_name, &TypePair::first);
  if (type == kTypes.end())
    throw InputError("its type '{}' is not supported; save it as float32", type_name);
  header.type = type->second;
  auto expected = static_cast<double>(c10::elementSize(header.type));
  for (const std::string& number : split(field(text, "shape", '(', ')'), ",")) {
    if (number.empty()) continue;
    if (header.sizes.size() == kMostAxes)
      throw InputError("it has more axes than the limit of {}", kMostAxes);
    std::int64_t& size = header.sizes.emplace_back(0);
    std::from_chars(number.data(), number.data() + number.size(), size);
    if (size <= 0) throw InputError("it is empty, or its shape is damaged");
    expected *= static_cast<double>(size);
  }
  if (expected > kMostBytes || header.bytes() + text.size() > file_size)
    throw InputError("the file is truncated");
  return header;
}

std::uint64_t NpyHeader::bytes() const {
  return c10::multiply_integers(sizes) * c10::elementSize(type);
}

at::Tensor NpyHeader::tensor_of(std::string_view values) const {
  std::vector<std::int64_t> stored = sizes;
  std::vector<std::int64_t> axes(sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (column_major) {
    std::ranges::reverse(stored);
    std::ranges::reverse(axes);
  }
  const at::Tensor tensor = at::empty(stored, type);
  auto* first = static_cast<char*>(tensor.data_ptr());
  values.copy(first, tensor.nbytes());
  for (std::size_t at = 0; big_endian && at < tensor.nbytes(); at += tensor.itemsize())
    std::reverse(first + at, first + at + tensor.itemsize());
  // NumPy takes any byte but 0 as true, and C++ only 1.
  if (type == at::kBool)
    std::transform(first, first + tensor.nbytes(), first, [](char byte) { return byte != 0; });
  return tensor.permute(axes).contiguous();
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
