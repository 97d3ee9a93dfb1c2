#include "bitflock/data/boxes/names.h"

#include <utf8proc.h>

#include <cctype>

#include "bitflock/base/text.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

// Its runs of letters, in lower case.
std::vector<std::string> words_in(const std::string& text) {
  std::string spaced = lower_case(text);
  std::ranges::replace_if(
      spaced, [](unsigned char letter) { return std::isalpha(letter) == 0; }, ' ');
  std::vector<std::string> words = split(spaced, " ");
  std::erase(words, "");
  return words;
}

std::string_view split_meant_by(std::string_view word) {
  for (const std::string_view ending : {"dataset", "set", "data", "images", "imgs", "labels"}) {
    if (word.ends_with(ending)) word.remove_suffix(ending.size());
  }
  if (word == kTrainAndVal) return kTrainAndVal;
  for (const char* other : {"eval", "evaluation", "validate", "minival", "holdout"}) {
    if (word == other) return "val";
  }
  return split_named(std::string(word));
}

}  // namespace

std::string split_among(const fs::path& path) {
  std::string_view split;
  for (const fs::path& part : path) {
    std::string_view before;
    for (const std::string& word : words_in(part)) {
      // COCO's "test-dev" is no validation split.
      if (word == "dev" && (!before.empty() || !lower_case(part.native()).starts_with(word)))
        continue;
      const std::string_view meant = word == "dev" ? "val" : split_meant_by(word);
      if (!meant.empty()) split = before == "train" && meant == "val" ? kTrainAndVal : meant;
      before = meant;
    }
  }
  return std::string(split);
}

std::string plain_name(const std::string& name) {
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  const std::string text = folded ? reinterpret_cast<const char*>(folded.get()) : name;
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    // "1-2" is not "12", and "Rh-" is not "Rh".
    const bool parts_words = std::string_view(" _-").find(text[at]) != std::string_view::npos &&
                             at > 0 && at + 1 < text.size() &&
                             !(is_digit(text[at - 1]) && is_digit(text[at + 1]));
    if (!parts_words) plain += text[at];
  }
  return plain;
}

}  // namespace bitflock
