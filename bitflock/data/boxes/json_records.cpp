#include "bitflock/data/boxes/json_records.h"

#include <istream>

#include "bitflock/base/nesting.h"

namespace bitflock {
namespace {

using nlohmann::json;

// Tells the line that the parser has reached.
class LineBuffer : public std::streambuf {
 public:
  explicit LineBuffer(std::string_view text) : counted_(text.data()) {
    char* begin = const_cast<char*>(text.data());  // only read
    setg(begin, begin, begin + text.size());
  }
  std::int64_t line() {
    const char* reached = gptr();
    return line_ += std::count(std::exchange(counted_, reached), reached, '\n');
  }

 private:
  const char* counted_;
  std::int64_t line_ = 1;
};

std::string text_of(const json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace

std::string JsonRecord::text(const char* key) const {
  if (!has(key)) refuse(fmt::format(R"(an entry of "{}" has no "{}")", list, key));
  return text_of(value.at(key));
}

std::int64_t JsonRecord::integer(const char* key) const {
  const std::optional<std::int64_t> number = whole_number_in(text(key));
  if (!number) refuse(fmt::format("\"{}\" is {}, not a whole number", key, text(key)));
  return *number;
}

std::array<double, 4> JsonRecord::four_numbers(const char* key) const {
  std::vector<std::string> fields;
  if (has(key) && value.at(key).is_array()) {
    for (const json& item : value.at(key)) fields.push_back(text_of(item));
  } else {
    fields = split(text(key), ",");
  }
  std::array<double, 4> numbers{};
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const std::optional<double> number =
        fields.size() == numbers.size() ? number_in(fields[i]) : std::nullopt;
    if (!number) refuse(fmt::format("\"{}\" is {}, not four finite numbers", key, text(key)));
    numbers[i] = *number;
  }
  return numbers;
}

void for_each_record(const fs::path& file, std::string_view text,
                     const std::function<void(const JsonRecord&)>& take, bool with_outlines) {
  using Event = json::parse_event_t;
  LineBuffer buffer(text);
  std::istream stream(&buffer);
  std::string list;
  bool in_list = false;
  std::int64_t line = 1;
  const auto keep = [&](int depth, Event event, json& value) {
    if (depth > kDeepestNesting) refuse_label(file, buffer.line(), kNestedTooDeeply);
    if (depth == 1 && event == Event::key) list = value.get<std::string>();
    if (depth == 1) in_list = event == Event::array_start;
    if (event == Event::key)
      return (with_outlines || value != "segmentation") && value != "geometry";
    if (depth != 2 || !in_list) return true;
    if (event == Event::object_start) line = buffer.line();
    if (event == Event::object_end) take({file, line, list, value});
    return event != Event::object_end;
  };
  try {
    std::ignore = json::parse(stream, keep);
  } catch (const json::exception& error) {
    const std::string_view problem = error.what();
    if (problem.find("ill-formed UTF-8") != std::string_view::npos)
      refuse_label(file, buffer.line(), "it is not UTF-8 text; save the file as UTF-8");
    const std::size_t cause = problem.find(": ");
    refuse_label(file, buffer.line(),
                 fmt::format("it is not valid JSON ({})",
                             problem.substr(cause == std::string_view::npos ? 0 : cause + 2)));
  }
}

}  // namespace bitflock
