#pragma once

// Runs a model in a target's own runtime, so that `verify` scores the file there with our readers
// and metrics. Runtimes come as Python packages, so a child runs outside_runtime.py.
//
// Each message is its length in 64 bits, then its bytes. The first is the model. A request is JSON
// with a count of the "files" that follow it, and a reply is JSON, too. To run, a request names the
// "inputs" and "outputs", which travel as .npy files. Any other asks for the "milliseconds" of the
// model, and of those that follow.

#include <sys/types.h>

#include "bitflock/base/descriptor.h"
#include "bitflock/base/files.h"
#include "bitflock/base/json.h"
#include "bitflock/train/model.h"

namespace bitflock {

class OutsideRuntime {
 public:
  /// `runtime` is as in `Target`.
  OutsideRuntime(std::string_view runtime, const fs::path& model);
  OutsideRuntime(const OutsideRuntime&) = delete;
  OutsideRuntime& operator=(const OutsideRuntime&) = delete;
  ~OutsideRuntime();

  /// Threads may call these at once.
  [[nodiscard]] Tensors run(const Feeds& feeds, const Names& wanted) const;
  /// For a slice of any size. A runtime holds a file to the batch size that it declares.
  [[nodiscard]] Tensors run_slice(const Model& model, const Tensors& inputs,
                                  const Names& wanted) const;
  /// Of a run on one thread, with the first inputs that it was given: the model's, then those of
  /// the `others`, which are the bytes of files in its format.
  [[nodiscard]] std::vector<double> milliseconds(const Names& others) const;

 private:
  Json ask(Json request, const Names& files) const;
  void send(const std::string& message) const;
  [[nodiscard]] std::string receive() const;
  [[nodiscard]] RunError gone() const;

  std::string runtime_;
  fs::path model_;
  std::string python_;
  pid_t child_ = 0;
  std::unique_ptr<Descriptor> requests_;
  std::unique_ptr<Descriptor> replies_;
  mutable std::mutex in_use_;
};

}  // namespace bitflock
