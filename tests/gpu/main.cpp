// These tests take the GPU if there is one, and else the stand-in beside this program.

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "bitflock/device/gpu.h"
#include "bitflock/exec/thread_pool.h"

int main(int count, char** values) try {
  using namespace bitflock;
  testing::InitGoogleTest(&count, values);
  if (const std::string_view absence = gpu_absence(); !absence.empty()) {
    std::cout << "[  SKIPPED ] the real GPU: " << absence << "\n";
    const auto program = std::filesystem::read_symlink("/proc/self/exe");
    ::setenv(kCudaModuleVariable, (program.parent_path() / "libtest_device.so").c_str(), 1);
  }
  std::cout << "On " << open_gpu(0).traits().kind << "\n";
  compute_on_this_thread_only();
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
