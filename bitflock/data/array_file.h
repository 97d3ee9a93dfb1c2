#pragma once

// NumPy's .npy and .npz files.

#include "bitflock/data/npy.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

bool has_array_extension(std::string_view file_name);

/// An array in a file, which is read when it is needed. Threads may read at once.
class StoredArray {
 public:
  /// Reads only the headers. An array in an .npz file that holds no numbers is left out.
  static std::vector<StoredArray> all_in(const std::string& path);

  /// Empty in an .npy file.
  [[nodiscard]] const std::string& key() const { return key_; }
  /// For messages.
  [[nodiscard]] std::string name() const {
    return key_.empty() ? path_ : fmt::format("{}[{}]", path_, key_);
  }
  [[nodiscard]] const Ints& sizes() const { return header_.sizes; }

  [[nodiscard]] at::Tensor read() const;
  /// An array whose rows cannot be reached singly, such as a compressed one, stays in memory.
  [[nodiscard]] at::Tensor read_row(std::int64_t row) const;

 private:
  struct Whole;
  [[nodiscard]] std::string read_part(std::uint64_t offset, std::uint64_t size) const;
  void read_header(std::uint64_t file_size);

  std::string path_;
  std::string key_;
  std::int64_t member_ = -1;  // its number in an .npz file
  bool compressed_ = false;
  NpyHeader header_;
  std::shared_ptr<Whole> whole_;
};

/// The one for each of the model's inputs: by name, or the only candidate for an only input.
std::vector<StoredArray> arrays_for_inputs(const std::vector<StoredArray>& arrays,
                                           const Graph& model);
/// The one with class numbers, or null.
const StoredArray* labels_among(const std::vector<StoredArray>& arrays, const Graph& model);

/// Whether the sizes are those that the port declares, from axis `first` on.
bool fits(const Port& port, const Ints& sizes, std::size_t first);

}  // namespace bitflock
