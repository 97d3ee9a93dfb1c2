#include "bitflock/data/boxes/labels.h"

#include "bitflock/base/error.h"

namespace bitflock {

void refuse_label(const fs::path& file, std::int64_t line, std::string_view problem) {
  constexpr std::size_t kLongest = 300;
  throw InputError("'{}', line {}: {}", file.string(), line, as_utf8(problem.substr(0, kLongest)));
}

}  // namespace bitflock
