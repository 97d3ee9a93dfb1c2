#include "bitflock/data/array_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>

#include "bitflock/base/activity.h"
#include "bitflock/base/files.h"
#include "bitflock/base/text.h"
#include "bitflock/data/zip_member.h"

namespace bitflock {
namespace {

constexpr zip_int64_t kMostMembers = 256;

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

Archive open_archive(const std::string& path) {
  Archive archive(zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  if (!archive)
    throw InputError("cannot read arrays '{}': it is no .npz file, or is truncated", path);
  return archive;
}

bool names_input(const StoredArray& array, const Graph& model) {
  return std::ranges::count(model.inputs, array.key(), &Port::name) > 0;
}

}  // namespace

struct StoredArray::Whole {
  std::mutex mutex;
  at::Tensor values;
};

bool has_array_extension(std::string_view file_name) {
  const std::string name = lower_case(file_name);
  return name.ends_with(".npy") || name.ends_with(".npz");
}

std::vector<StoredArray> StoredArray::all_in(const std::string& path) {
  StoredArray array;
  array.path_ = path;
  const std::uint64_t size = size_of_file(path, "array");
  if (size < 2 || read_file_part(path, "array", 0, 2) != "PK") {
    array.read_header(size);
    return {array};
  }
  const Archive archive = open_archive(path);
  if (zip_get_num_entries(archive.get(), 0) > kMostMembers)
    throw InputError(
        "'{}' holds more arrays than the limit of {}; stack the samples into one for each input",
        path, kMostMembers);
  std::vector<StoredArray> arrays;
  std::exception_ptr failure;
  for (array.member_ = 0; array.member_ < zip_get_num_entries(archive.get(), 0); ++array.member_) {
    zip_stat_t member{};
    if (zip_stat_index(archive.get(), array.member_, 0, &member) != 0) continue;
    const std::string_view name = member.name;
    if (!name.ends_with(".npy")) continue;
    array.key_ = name.substr(0, name.size() - 4);
    array.compressed_ = member.comp_method != ZIP_CM_STORE;
    if (!could_be_stored(member, size))
      throw InputError("cannot read array '{}': it claims {} bytes, which the file cannot hold",
                       array.name(), member.size);
    try {
      array.read_header(member.size);
      arrays.push_back(array);
    } catch (const InputError&) {  // people keep file names and the like beside their arrays
      failure = std::current_exception();
    }
  }
  if (!arrays.empty()) return arrays;
  if (failure) std::rethrow_exception(failure);
  throw InputError("'{}' holds no arrays", path);
}

void StoredArray::read_header(std::uint64_t file_size) {
  const std::string start = read_part(0, std::min<std::uint64_t>(file_size, NpyHeader::kStartSize));
  try {
    header_ =
        NpyHeader::parse(read_part(0, std::min(file_size, NpyHeader::size_from(start))), file_size);
  } catch (const InputError& error) {
    throw InputError("cannot read array '{}': {}", name(), error.what());
  }
  whole_ = std::make_shared<Whole>();
}

std::string StoredArray::read_part(std::uint64_t offset, std::uint64_t size) const {
  if (size > kMaxFileBytes)
    throw InputError(
        "array '{}' must be read whole, and is over the limit of 2 GiB for that; save it with "
        "numpy.save, or in parts",
        name());
  if (member_ < 0) return read_file_part(path_, "array", offset, size);
  const UsingFile use("reading", path_);
  std::optional<std::string> bytes = read_member(open_archive(path_).get(), member_, offset, size);
  if (!bytes) throw InputError("cannot read array '{}': the file is damaged", name());
  return std::move(*bytes);
}

at::Tensor StoredArray::read() const {
  return header_.tensor_of(read_part(header_.offset, header_.bytes()));
}

at::Tensor StoredArray::read_row(std::int64_t row) const {
  if (sizes().front() == 1) return read()[0];
  if (compressed_ || header_.column_major) {
    const std::scoped_lock lock(whole_->mutex);
    if (!whole_->values.defined()) whole_->values = read();
    return whole_->values[row];
  }
  NpyHeader one = header_;
  one.sizes.erase(one.sizes.begin());
  return one.tensor_of(read_part(one.offset + row * one.bytes(), one.bytes()));
}

const StoredArray* labels_among(const std::vector<StoredArray>& arrays, const Graph& model) {
  const auto found = std::ranges::find_if(arrays, [&](const StoredArray& array) {
    return std::ranges::count(Names{"labels", "label", "y"}, array.key()) > 0 &&
           !names_input(array, model);
  });
  return found == arrays.end() ? nullptr : &*found;
}

std::vector<StoredArray> arrays_for_inputs(const std::vector<StoredArray>& arrays,
                                           const Graph& model) {
  const StoredArray* labels = labels_among(arrays, model);
  std::vector<StoredArray> others;
  std::ranges::copy_if(arrays, std::back_inserter(others),
                       [&](const auto& array) { return &array != labels; });
  if (others.size() == 1 && model.inputs.size() == 1) return others;
  std::vector<StoredArray> chosen;
  for (const Port& input : model.inputs) {
    const auto found = std::ranges::find(others, input.name, &StoredArray::key);
    if (found == others.end()) {
      Names names;
      for (const StoredArray& array : arrays) names.push_back(array.name());
      throw InputError(
          "the model's input '{}' needs an array of that name in an .npz file, but there is only "
          "'{}'",
          input.name, fmt::join(names, "', '"));
    }
    chosen.push_back(*found);
  }
  return chosen;
}

bool fits(const Port& port, const Ints& sizes, std::size_t first) {
  if (!port.shape) return true;
  if (port.shape->size() != sizes.size()) return false;
  for (std::size_t axis = first; axis < sizes.size(); ++axis) {
    if ((*port.shape)[axis].size >= 0 && (*port.shape)[axis].size != sizes[axis]) return false;
  }
  return true;
}

}  // namespace bitflock
