// What LibTorch needs to put tensors on the stand-in.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "tests/stand_in/stand_in.h"

// NOLINTBEGIN(bugprone-throwing-static-initialization): LibTorch registers backends this way
namespace stand_in {
namespace {

constexpr c10::DeviceType kType = c10::kPrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::mutex blocks_mutex;
std::map<const void*, std::size_t, std::greater<>> blocks;
thread_local c10::DeviceIndex current = 0;

class Allocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    void* block = c10::alloc_cpu(size + 1);
    std::memset(block, 0xff, size);  // NaN, for whoever reads what was not written
    const std::scoped_lock lock(blocks_mutex);
    blocks[block] = size;
    return {block, block, release, device()};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  static void release(void* block) {
    const std::scoped_lock lock(blocks_mutex);
    blocks.erase(block);
    c10::free_cpu(block);
  }
};

Allocator allocator;

// All work is done at once, so there is one stream and events need do nothing.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  [[nodiscard]] c10::Device getDevice() const override { return {kType, current}; }
  void uncheckedSetDevice(c10::Device to) const noexcept override { current = to.index(); }
  void setDevice(c10::Device to) const override { uncheckedSetDevice(to); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device to) const override {
    return {kType, std::exchange(current, to.index())};
  }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 16; }
  [[nodiscard]] c10::Stream getStream(c10::Device of) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, of);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }
  void record(void** /*event*/, const c10::Stream& /*stream*/, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

template <class T>
using Given = std::optional<T>;

void require_own(const Given<c10::Device>& wanted) {
  const c10::DeviceIndex index = wanted && wanted->has_index() ? wanted->index() : current;
  TORCH_CHECK(index == device().index(), "a tensor was made on another worker's GPU");
}

at::Tensor empty(at::IntArrayRef sizes, Given<at::ScalarType> type, Given<at::Layout> /*layout*/,
                 Given<c10::Device> wanted, Given<bool> /*pinned*/,
                 Given<at::MemoryFormat> format) {
  require_own(wanted);
  return at::detail::empty_generic(sizes, &allocator, kKeys, type.value_or(at::kFloat), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Given<at::ScalarType> type,
                         Given<at::Layout> /*layout*/, Given<c10::Device> wanted,
                         Given<bool> /*pinned*/) {
  require_own(wanted);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           type.value_or(at::kFloat));
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("testdevice");
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

}  // namespace

bool is_on_device(const void* first, std::size_t size) {
  const std::scoped_lock lock(blocks_mutex);
  const auto block = blocks.lower_bound(first);
  return block != blocks.end() && static_cast<const char*>(first) + size <=
                                      static_cast<const char*>(block->first) + block->second;
}

}  // namespace stand_in
// NOLINTEND(bugprone-throwing-static-initialization)
