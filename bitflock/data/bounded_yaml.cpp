#include "bitflock/data/bounded_yaml.h"

#include "bitflock/base/nesting.h"

namespace bitflock {
namespace {

constexpr std::size_t kLongestText = 1U << 20U;
constexpr std::size_t kLongestExpansion = 4 * kLongestText;
// About the least that a value takes in a text, with its separator.
constexpr std::size_t kBytesOfValue = 2;

// An alias is the node that it names, so this walks each as often as a reader could.
void charge(const YAML::Node& node, int depth, std::size_t& spent) {
  if (depth > kDeepestNesting) throw YAML::Exception(node.Mark(), std::string(kNestedTooDeeply));
  spent += kBytesOfValue + (node.IsScalar() ? node.Scalar().size() : 0);
  if (spent > kLongestExpansion)
    throw YAML::Exception(node.Mark(), "its aliases expand past the limit of 4 MiB");
  for (const auto& item : node) {
    if (node.IsMap()) charge(item.first, depth + 1, spent);
    charge(node.IsMap() ? item.second : item, depth + 1, spent);
  }
}

}  // namespace

YAML::Node load_bounded_yaml(const std::string& text) {
  YAML::Mark mark;
  if (text.size() > kLongestText)
    throw YAML::Exception(mark, "it is longer than the limit of 1 MiB");
  if (const std::optional<std::size_t> line = line_of_too_many_brackets(text)) {
    mark.line = static_cast<int>(*line) - 1;
    throw YAML::Exception(mark, std::string(kNestedTooDeeply));
  }
  try {
    const YAML::Node root = YAML::Load(text);
    std::size_t spent = 0;
    charge(root, 0, spent);
    return root;
  } catch (const YAML::ParserException& error) {
    // These are its words for a stack that has grown too deep.
    if (error.msg != YAML::ErrorMsg::BAD_FILE) throw;
    throw YAML::Exception(error.mark, std::string(kNestedTooDeeply));
  }
}

}  // namespace bitflock
