#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bitflock {

/// Named values that must be equal in two places: on two workers, or before and after a resume.
class Facts {
 public:
  struct Difference {
    std::string name;
    std::optional<std::string> first;  // nothing if that side lacks the name
    std::optional<std::string> second;
  };

  Facts() = default;
  /// From `bytes()`.
  explicit Facts(std::string bytes) : bytes_(std::move(bytes)) {}

  /// Names must differ, and neither text may hold a zero byte.
  void add(std::string_view name, std::string_view value);
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

  /// The earliest fact of `first` that `second` does not share; else one that only `second` has.
  static std::optional<Difference> difference(const Facts& first, const Facts& second);

 private:
  std::string bytes_;
};

}  // namespace bitflock
