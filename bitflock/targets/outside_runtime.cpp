#include "bitflock/targets/outside_runtime.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <outside_runtime_script.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "bitflock/data/npy.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

constexpr const char* kPythonVariable = "BITFLOCK_PYTHON";

// The package's command names its own Python. In a checkout, `make check` has made one.
std::string python_to_ask() {
  if (const char* named = std::getenv(kPythonVariable)) return named;
  const fs::path own =
      fs::read_symlink("/proc/self/exe").parent_path().parent_path() / ".venv/bin/python";
  return fs::exists(own) ? own.string() : "python3";
}

// Its reading end, and its writing end.
std::array<int, 2> new_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("cannot make a pipe: {}", last_error());
  return ends;
}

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

OutsideRuntime::OutsideRuntime(std::string_view runtime, const fs::path& model)
    : runtime_(runtime), model_(model), python_(python_to_ask()) {
  const auto [their_requests, requests] = new_pipe();
  const auto [replies, their_replies] = new_pipe();
  requests_ = std::make_unique<Descriptor>(requests);
  replies_ = std::make_unique<Descriptor>(replies);
  // Without the current folder in its path, where a user's "onnx" would hide the package.
  Names words = {python_, "-c", "import sys; del sys.path[0]; exec(sys.argv.pop())", runtime_,
                 kOutsideRuntimeScript};
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, their_requests, STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, their_replies, STDOUT_FILENO);
  errno = ::posix_spawnp(&child_, pointers[0], &actions, nullptr, pointers.data(), environ);
  const std::string failure = errno == 0 ? "" : last_error();
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(their_requests);
  ::close(their_replies);
  if (!failure.empty())
    throw InputError("cannot start '{}': {}; set {} to a Python that has {}", python_, failure,
                     kPythonVariable, runtime_);
  send(model.extension() == ".onnx" ? read_onnx_bytes(model) : read_file(model, "model"));
}

OutsideRuntime::~OutsideRuntime() {
  ::kill(child_, SIGKILL);
  ::waitpid(child_, nullptr, 0);
}

RunError OutsideRuntime::gone() const {
  return RunError("'{}' ended while it ran '{}' in {}", python_, model_.string(), runtime_);
}

void OutsideRuntime::send(const std::string& message) const {
  const std::uint64_t size = message.size();
  if (!write_all(requests_->number(), {reinterpret_cast<const char*>(&size), sizeof(size)}) ||
      !write_all(requests_->number(), message))
    throw gone();
}

std::string OutsideRuntime::receive() const {
  const auto fill = [&](char* bytes, std::uint64_t size) {
    for (std::size_t done = 0; done < size;) {
      const ssize_t got = ::read(replies_->number(), bytes + done, size - done);
      if (got == 0 || (got < 0 && errno != EINTR)) throw gone();
      if (got > 0) done += got;
    }
  };
  std::uint64_t size = 0;
  fill(reinterpret_cast<char*>(&size), sizeof(size));
  std::string message(size, '\0');
  fill(message.data(), size);
  return message;
}

Json OutsideRuntime::ask(Json request, const Names& files) const {
  request["files"] = files.size();
  send(request.dump());
  for (const std::string& file : files) send(file);
  Json reply = Json::parse(receive());
  if (reply.contains("missing"))
    throw InputError("'{}' has no module {}; pip install {}, or set {} to another Python", python_,
                     reply["missing"].dump(), reply["packages"].get<std::string>(),
                     kPythonVariable);
  if (reply.contains("error"))
    throw RunError("{} cannot run '{}': {}", runtime_, model_.string(),
                   reply["error"].get<std::string>());
  return reply;
}

Tensors OutsideRuntime::run(const Feeds& feeds, const Names& wanted) const {
  Names fed;
  Names files;
  for (const auto& [name, feed] : feeds) {
    fed.push_back(name);
    files.push_back(serialize_npy(feed));
  }
  const std::scoped_lock lock(in_use_);
  ask({{"inputs", fed}, {"outputs", wanted}}, files);
  Tensors outputs(wanted.size());
  for (at::Tensor& output : outputs) {
    const std::string bytes = receive();
    const std::string_view file = bytes;
    const auto header = NpyHeader::parse(file.substr(0, NpyHeader::size_from(file)), file.size());
    output = header.tensor_of(file.substr(header.offset));
  }
  return outputs;
}

std::vector<double> OutsideRuntime::milliseconds(const Names& others) const {
  const std::scoped_lock lock(in_use_);
  return ask(Json::object(), others).at("milliseconds");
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
