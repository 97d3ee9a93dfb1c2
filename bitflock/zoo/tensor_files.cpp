#include "bitflock/zoo/tensor_files.h"

#include <ATen/ops/empty.h>

#include <set>

#include "bitflock/base/nesting.h"
#include "bitflock/base/whole_json.h"
#include "bitflock/data/zip_member.h"
#include "bitflock/graph/limits.h"
#include "bitflock/zoo/pickle.h"

namespace bitflock {
namespace {

using Storages = std::map<std::string, std::string_view>;

[[noreturn]] void refuse() { throw InputError("it is damaged or truncated"); }

void require(bool holds) {
  if (!holds) refuse();
}

std::string_view take(std::string_view& bytes, std::uint64_t count) {
  require(count <= bytes.size());
  return std::exchange(bytes, bytes.substr(count)).substr(0, count);
}

std::uint64_t take_length(std::string_view& bytes) {
  std::uint64_t length = 0;
  take(bytes, sizeof(length)).copy(reinterpret_cast<char*>(&length), sizeof(length));
  return length;
}

at::Tensor floats_in(std::string_view bytes, at::ScalarType type) {
  const at::Tensor stored =
      at::empty({static_cast<std::int64_t>(bytes.size() / c10::elementSize(type))}, type);
  bytes.copy(static_cast<char*>(stored.data_ptr()), stored.nbytes());
  return stored.to(at::kFloat);
}

NamedTensors parse_safetensors(std::string_view bytes, Notes& notes) {
  static const std::map<std::string, at::ScalarType> types = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}};
  constexpr std::size_t kLongestHeader = 16U << 20U;
  const std::uint64_t length = take_length(bytes);
  const std::string_view text = take(bytes, length);
  if (length > kLongestHeader) throw InputError("its header is longer than the limit of 16 MiB");
  if (line_of_too_many_brackets(text)) throw InputError("{}", kNestedTooDeeply);
  const auto header = parse_whole_json(text);
  const auto extent_of = [](const nlohmann::json& entry) {
    return entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  };
  // Tensors that share their bytes would each take a copy.
  std::uint64_t unclaimed = bytes.size();
  for (const auto& entry : header) {
    if (!types.contains(entry.value("dtype", ""))) continue;
    const auto [begin, end] = extent_of(entry);
    require(begin <= end && end <= bytes.size() && entry.at("shape").size() <= kMostAxes);
    if (end - begin > unclaimed) throw InputError("its tensors claim more bytes than it has");
    unclaimed -= end - begin;
  }
  NamedTensors tensors;
  for (const auto metadata = header.value("__metadata__", nlohmann::json::object());
       const auto& [key, value] : metadata.items()) {
    if (value.is_string()) notes[key] = value.get<std::string>();
  }
  for (const auto& [name, entry] : header.items()) {
    const auto type = types.find(entry.value("dtype", ""));
    if (type == types.end()) continue;
    const auto [begin, end] = extent_of(entry);
    tensors[name] = floats_in(bytes.substr(begin, end - begin), type->second)
                        .reshape(entry.at("shape").get<Ints>());
  }
  return tensors;
}

// Its persistent id is ("storage", type, key, device, elements).
struct Storage {
  std::string key;
  at::ScalarType type;

  static std::optional<Storage> of(const Pickle& pickle, const Pickle::Value& value) {
    static const std::map<std::string, at::ScalarType> types = {
        {"Double", at::kDouble},     {"Float", at::kFloat}, {"Half", at::kHalf},
        {"BFloat16", at::kBFloat16}, {"Long", at::kLong},   {"Int", at::kInt},
        {"Short", at::kShort}};
    if (value.kind != Pickle::Kind::persistent || value.items.size() < 5) return std::nullopt;
    Storage storage{pickle[value.items[2]].text, at::kByte};
    for (const auto& [name, type] : types) {
      if (pickle[value.items[1]].text.ends_with("." + name + "Storage")) storage.type = type;
    }
    return storage;
  }
};

class Collector {
 public:
  Collector(const Pickle& pickle, const Storages& storages, Notes& notes)
      : pickle_(pickle), storages_(storages), notes_(notes) {
    collect(pickle.root(), "", 0);
  }
  [[nodiscard]] const NamedTensors& tensors() const { return tensors_; }

 private:
  void collect(Pickle::Id id, const std::string& name, int depth) {
    constexpr int kDeepest = 64;
    constexpr std::size_t kLongestName = 500;
    const Pickle::Value& value = pickle_[id];
    if (depth > kDeepest || name.size() > kLongestName) return;
    if (!name.empty()) add_note(value, name.substr(1));
    if (!seen_.insert(id).second) return;
    if (value.text.starts_with("torch._utils._rebuild_tensor")) add_tensor(value, name);
    if (value.text.starts_with("torch._utils._rebuild_parameter") && !value.items.empty())
      collect(value.items[0], name, depth + 1);
    for (std::size_t i = 0; i + 1 < value.entries.size(); i += 2) {
      const std::string& key = pickle_[value.entries[i]].text;
      const bool is_inner =
          key.empty() || key == "_modules" || key == "_parameters" || key == "_buffers";
      collect(value.entries[i + 1], is_inner ? name : fmt::format("{}.{}", name, key), depth + 1);
    }
  }

  void add_note(const Pickle::Value& value, const std::string& name) {
    constexpr std::size_t kMostNotes = 20000;
    constexpr std::size_t kLongestText = 200;
    if (notes_.size() >= kMostNotes || value.text.size() > kLongestText) return;
    const bool is_tuple = value.kind == Pickle::Kind::sequence && !value.items.empty();
    const Pickle::Value& first = is_tuple ? pickle_[value.items[0]] : value;
    if (first.kind == Pickle::Kind::integer) notes_[name] = std::to_string(first.number);
    if (value.kind == Pickle::Kind::text) notes_[name] = value.text;
    // An object comes before the dicts of its attributes, which have its name too.
    if (value.kind == Pickle::Kind::object && !value.text.empty() &&
        !value.text.starts_with("torch._utils") && !value.text.starts_with("collections."))
      notes_.emplace(fmt::format("{}.{}", name, kClassNote), value.text);
  }

  // The arguments are the storage, the offset, the sizes and the strides.
  void add_tensor(const Pickle::Value& call, const std::string& name) {
    require(call.items.size() >= 4);
    const std::optional<Storage> storage = Storage::of(pickle_, pickle_[call.items[0]]);
    if (name.empty() || !storage || !c10::isFloatingType(storage->type)) return;
    require(storages_.contains(storage->key));
    const auto numbers = [&](std::size_t argument) {
      require(pickle_[call.items[argument]].items.size() <= kMostAxes);
      Ints all;
      for (const Pickle::Id item : pickle_[call.items[argument]].items)
        all.push_back(pickle_[item].number);
      return all;
    };
    at::Tensor& all = converted_[storage->key];
    if (!all.defined()) all = floats_in(storages_.at(storage->key), storage->type);
    const at::Tensor tensor = all.as_strided(numbers(2), numbers(3), pickle_[call.items[1]].number);
    // With a stride of 0, one stored value stands for any number of them.
    constexpr std::int64_t kMostRepeated = 1 << 20;
    if (tensor.numel() > std::max(all.numel(), kMostRepeated))
      throw InputError("its tensor '{}' claims {} values, but only {} are stored", name.substr(1),
                       tensor.numel(), all.numel());
    tensors_[name.substr(1)] = tensor;
  }

  const Pickle& pickle_;
  const Storages& storages_;
  Notes& notes_;
  std::set<Pickle::Id> seen_;
  NamedTensors converted_;
  NamedTensors tensors_;
};

// By their names below the archive's one folder.
std::map<std::string, std::string> members_of(std::string_view bytes) {
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open_from_source(source, ZIP_RDONLY, nullptr), zip_discard);
  if (!archive) zip_source_free(source);
  require(archive != nullptr);
  std::vector<zip_stat_t> listed(zip_get_num_entries(archive.get(), 0));
  std::uint64_t room = kMaxFileBytes;
  for (std::size_t index = 0; index < listed.size(); ++index) {
    require(zip_stat_index(archive.get(), index, 0, &listed[index]) == 0);
    if (listed[index].size > room) throw InputError("it unpacks to more than the limit of 2 GiB");
    require(could_be_stored(listed[index], bytes.size()));
    room -= listed[index].size;
  }
  std::map<std::string, std::string> members;
  for (const zip_stat_t& member : listed) {
    std::optional<std::string> content = read_member(archive.get(), member.index, 0, member.size);
    if (!content) refuse();
    const std::string name = member.name;
    members[name.substr(name.find('/') + 1)] = std::move(*content);
  }
  return members;
}

NamedTensors parse_archive(std::string_view bytes, Notes& notes) {
  constexpr std::string_view kFolder = "data/";
  const std::map<std::string, std::string> members = members_of(bytes);
  if (!members.contains("data.pkl"))
    throw InputError("it is an archive, but not one of torch.save");
  Storages storages;
  for (const auto& [name, content] : members) {
    if (name.starts_with(kFolder)) storages[name.substr(kFolder.size())] = content;
  }
  std::string_view pickled = members.at("data.pkl");
  return Collector(Pickle(pickled), storages, notes).tensors();
}

// Before PyTorch 1.6: three pickles about the format, the object, the storages' keys, and those.
NamedTensors parse_stream(std::string_view bytes, Notes& notes) {
  for (int i = 0; i < 3; ++i) const Pickle passed(bytes);
  const Pickle object(bytes);
  const Pickle keys(bytes);
  std::map<std::string, std::size_t> widths;
  for (const Pickle::Value& value : object.values()) {
    if (const std::optional<Storage> storage = Storage::of(object, value))
      widths[storage->key] = c10::elementSize(storage->type);
  }
  Storages storages;
  for (const Pickle::Id key : keys[keys.root()].items) {
    const std::uint64_t elements = take_length(bytes);
    storages[keys[key].text] = take(bytes, elements * widths[keys[key].text]);
  }
  return Collector(object, storages, notes).tensors();
}

}  // namespace

NamedTensors parse_tensor_file(std::string_view bytes, Notes* notes) {
  Notes unwanted;
  Notes& found = notes != nullptr ? *notes : unwanted;
  try {
    if (bytes.starts_with("PK\3\4")) return parse_archive(bytes, found);
    if (bytes.size() > 8 && bytes[8] == '{') return parse_safetensors(bytes, found);
    if (bytes.starts_with('\x80')) return parse_stream(bytes, found);
  } catch (const nlohmann::json::exception&) {
    refuse();
  } catch (const c10::Error&) {
    refuse();
  }
  throw InputError("it is no safetensors file, and none that torch.save wrote");
}

}  // namespace bitflock
