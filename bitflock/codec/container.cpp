#include "bitflock/codec/container.h"

#include "bitflock/base/digest.h"
#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::string_view kMagic = "BFC";
constexpr std::uint64_t kFormat = 1;
constexpr std::int64_t kLongestSide = 65535;
constexpr std::size_t kChecksumPlace = 16;

std::string little_endian(std::uint64_t number, unsigned count) {
  std::string bytes;
  for (unsigned i = 0; i < count; ++i) bytes += static_cast<char>(number >> (8 * i));
  return bytes;
}

std::uint64_t number_in(std::string_view bytes) {
  std::uint64_t number = 0;
  for (unsigned shift = 0; const char byte : bytes) {
    number |= std::uint64_t{static_cast<std::uint8_t>(byte)} << shift;
    shift += 8;
  }
  return number;
}

std::uint64_t from_digest(const std::string& digits) { return std::stoull(digits, nullptr, 16); }

std::string checksum(std::string_view header, std::string_view payload) {
  return little_endian(from_digest(digest(std::string(header).append(payload))), 4);
}

}  // namespace

void require_codable(Size size) {
  if (size.height < 1 || size.width < 1 || size.longest() > kLongestSide ||
      size.height * size.width > kMaxImagePixels)
    throw InputError(
        "its size is {} x {} pixels, and a coded image has 1 to {} on a side and at most {} in all",
        size.width, size.height, kLongestSide, kMaxImagePixels);
}

Container Container::parse(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) && !kMagic.starts_with(bytes))
    throw InputError("it is not a file from 'bitflock encode'");
  if (bytes.size() < kHeaderBytes) throw InputError("it is cut short");
  if (const std::uint64_t format = number_in(bytes.substr(3, 1)); format != kFormat)
    throw InputError("it has format {}; upgrade bitflock to open it", format);
  const auto side = [&](std::size_t place) {
    return static_cast<std::int64_t>(number_in(bytes.substr(place, 2)));
  };
  Container container{{side(4), side(6)},
                      fmt::format("{:016x}", number_in(bytes.substr(8, 8))),
                      bytes.substr(kHeaderBytes)};
  require_codable(container.size);
  if (bytes.substr(kChecksumPlace, 4) !=
      checksum(bytes.substr(0, kChecksumPlace), container.payload))
    throw InputError("it fails its checksum, so it is cut short or altered");
  return container;
}

std::string Container::bytes() const {
  const std::string header = std::string(kMagic) + little_endian(kFormat, 1) +
                             little_endian(size.height, 2) + little_endian(size.width, 2) +
                             little_endian(from_digest(model), 8);
  return (header + checksum(header, payload)).append(payload);
}

}  // namespace bitflock
