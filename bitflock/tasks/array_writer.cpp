#include "bitflock/tasks/array_writer.h"

#include <algorithm>

namespace bitflock {
namespace {

// In a file's name. With `keeps_odd`, only what cannot be in one is replaced.
std::string made_safe(std::string name, bool keeps_odd) {
  constexpr std::size_t kLongest = 200;
  name.resize(std::min(name.size(), kLongest));
  const auto is_replaced = [&](unsigned char letter) {
    return keeps_odd ? letter == '/' || letter == 0
                     : letter < 0x80 && std::isalnum(letter) == 0 && letter != '-';
  };
  std::ranges::replace_if(name, is_replaced, '_');
  return name;
}

}  // namespace

ArrayWriter::ArrayWriter(const Names& inputs, bool named, const Graph& graph, PredictionFolder& out)
    : out_(out) {
  const std::size_t outputs = graph.outputs.size();
  const Names stems = distinct_stems(inputs);
  names_ = distinct_names(inputs.size() * outputs, 2, [&](std::size_t index, int level) {
    const std::string& output = graph.outputs[index % outputs].name;
    return made_safe(named ? stems[index / outputs] + "_" + output : output, level > 0);
  });
  for (std::string& name : names_) name += ".npy";
  out.claim(names_, inputs);
}

std::string ArrayWriter::write(const Names& arrays) {
  std::string written;
  for (const std::string& array : arrays) {
    const std::string& name = names_.at(next_++);
    out_.write(name, array);
    written += fmt::format("wrote {}\n", (out_.path() / name).string());
  }
  return written;
}

}  // namespace bitflock
