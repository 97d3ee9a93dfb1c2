#include "bitflock/targets/outside_runtime.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bitflock/base/descriptor.h"
#include "bitflock/data/npy.h"

namespace bitflock {
namespace {

RunError gone() { return RunError("the runtime that was to run the model has ended"); }

// From `first` on; a short last piece is filled with repeats.
Feeds piece_of(const Graph& graph, const Feeds& feeds, std::int64_t first, std::int64_t size) {
  Feeds piece;
  for (const Port& port : graph.inputs) {
    if (!feeds.contains(port.name)) continue;
    const at::Tensor feed = feeds.at(port.name).cpu();
    const at::Tensor rows = at::arange(first, first + size, at::kLong).clamp_max(feed.size(0) - 1);
    const bool lacks_batch_axis = port.shape && std::ssize(*port.shape) < feed.dim();
    piece[port.name] = lacks_batch_axis ? feed[first] : feed.index_select(0, rows);
  }
  return piece;
}

}  // namespace

bool OutsideRuntime::is_offered() { return std::getenv(kVariable) != nullptr; }

OutsideRuntime::OutsideRuntime() {
  const char* pipes = std::getenv(kVariable);
  if (pipes == nullptr || !(std::istringstream(pipes) >> requests_ >> replies_) ||
      ::fcntl(requests_, F_GETFD) < 0 || ::fcntl(replies_, F_GETFD) < 0)
    throw InputError("{} is only for bitflock.verify; unset it", kVariable);
}

void OutsideRuntime::send(const std::string& message) const {
  const std::uint64_t size = message.size();
  if (!write_all(requests_, {reinterpret_cast<const char*>(&size), sizeof(size)}) ||
      !write_all(requests_, message))
    throw gone();
}

std::string OutsideRuntime::receive(std::uint64_t size) const {
  std::string bytes(size, '\0');
  for (std::size_t done = 0; done < size;) {
    const ssize_t got = ::read(replies_, &bytes[done], size - done);
    if (got == 0 || (got < 0 && errno != EINTR)) throw gone();
    if (got > 0) done += got;
  }
  return bytes;
}

at::Tensor OutsideRuntime::receive_tensor() const {
  std::uint64_t size = 0;
  std::memcpy(&size, receive(sizeof(size)).data(), sizeof(size));
  const std::string bytes = receive(size);
  const std::string_view file = bytes;
  const NpyHeader header = NpyHeader::parse(file.substr(0, NpyHeader::size_from(file)), size);
  return header.tensor_of(file.substr(header.offset));
}

Tensors OutsideRuntime::run(const Feeds& feeds, const Names& wanted) const {
  Names fed;
  for (const auto& [name, feed] : feeds) fed.push_back(name);
  const std::scoped_lock lock(in_use_);
  send(nlohmann::json{{"inputs", fed}, {"outputs", wanted}}.dump());
  for (const auto& [name, feed] : feeds) send(serialize_npy(feed));
  Tensors outputs(wanted.size());
  for (at::Tensor& output : outputs) output = receive_tensor();
  return outputs;
}

Tensors OutsideRuntime::run_slice(const Model& model, const Tensors& inputs,
                                  const Names& wanted) const {
  const Feeds feeds = feeds_for(model.graph, inputs);
  const std::int64_t count = inputs.front().size(0);
  // Singly if the size is free, since post-processing may take only one image whatever the input
  // says.
  const std::int64_t size = std::max<std::int64_t>(model.runtime.batching.baked, 1);
  std::vector<Tensors> pieces(wanted.size());
  for (std::int64_t first = 0; first < count; first += size) {
    const Tensors outputs = run(piece_of(model.graph, feeds, first, size), wanted);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const bool by_image = outputs[i].dim() > 0 && outputs[i].size(0) == size;
      pieces[i].push_back(by_image ? outputs[i].slice(0, 0, count - first)
                                   : outputs[i].unsqueeze(0));
    }
  }
  Tensors joined;
  for (const Tensors& parts : pieces)
    joined.push_back(to_device(at::cat(parts), model.runtime.device));
  return joined;
}

}  // namespace bitflock
