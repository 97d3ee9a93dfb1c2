#include "fuzz/harness.h"

#include <fstream>

#include "bitflock/base/digest.h"

namespace bitflock {

// These stand in for base/digest.cpp. With every checksum zero, a changed input still passes it.
std::string digest(std::string_view /*bytes*/) { return "0000000000000000"; }
std::string digest_of_file(const fs::path& /*path*/, std::string_view /*kind*/) {
  return digest("");
}

namespace fuzz {

std::vector<std::string_view> parts_of(std::string_view input, std::size_t count) {
  constexpr std::string_view kBetween = "\n=====\n";
  std::vector<std::string_view> parts;
  while (parts.size() + 1 < count) {
    parts.push_back(input.substr(0, input.find(kBetween)));
    input.remove_prefix(std::min(input.size(), parts.back().size() + kBetween.size()));
  }
  parts.push_back(input);
  return parts;
}

fs::path written(const fs::path& name, std::string_view content) {
  if (name.has_parent_path()) fs::create_directories(name.parent_path());
  std::ofstream(name, std::ios::binary) << content;
  return name;
}

}  // namespace fuzz
}  // namespace bitflock

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  bitflock::fuzz::accepts(
      [&] { bitflock::fuzz::parse({reinterpret_cast<const char*>(bytes), size}); });
  return 0;
}
