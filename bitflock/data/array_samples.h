#pragma once

#include "bitflock/data/array_file.h"
#include "bitflock/data/file_list.h"

namespace bitflock {

/// Samples that the user has prepared as arrays. A file holds one, or many along the first axis.
class ArraySamples {
 public:
  /// Refuses arrays that do not fit the model's inputs.
  ArraySamples(const FileList& files, const Graph& model);

  [[nodiscard]] std::int64_t size() const { return ends_.back(); }
  /// Whether all have the same sizes.
  [[nodiscard]] bool are_alike() const;
  /// One for each sample, or none unless every file has them.
  [[nodiscard]] const Ints& labels() const { return labels_; }
  /// From a value for each file.
  [[nodiscard]] Ints for_each_sample(const Ints& by_file) const;

  /// For each input, a row for each of these samples.
  [[nodiscard]] std::vector<at::Tensor> load(const Ints& samples) const;

 private:
  struct Input {
    StoredArray array;
    Ints sizes;     // of one sample
    bool has_rows;  // else it serves all samples of its file
  };

  static Input input_from(const StoredArray& array, const Port& port, bool batched);
  void add_labels(const StoredArray& array, std::int64_t count);

  std::vector<std::vector<Input>> files_;
  Ints ends_;  // of each file's samples
  Ints labels_;
};

}  // namespace bitflock
