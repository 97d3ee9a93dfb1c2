#!/usr/bin/env bash
# Cross-compiles bitflock/kernels for 64-bit Arm, and runs its tests under QEMU.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/install-packages.sh cmake g++-aarch64-linux-gnu googletest ninja-build qemu-user

# Unpacked apart, so that this machine's packages need no second architecture.
libraries=$PWD/build/arm/libraries
if [[ ! -d $libraries/usr ]]; then
  mkdir -p "$libraries/lists/partial"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State::Lists="$libraries/lists" -o Dir::Cache="$libraries")
  "${apt[@]}" update
  (cd "$libraries" && "${apt[@]}" download libhwy-dev 'libhwy1*' libxxhash-dev libxxhash0)
  for package in "$libraries"/*.deb; do dpkg-deb --extract "$package" "$libraries"; done
fi

cmake -S tools/arm -B build/arm -G Ninja --log-level=WARNING -DBITFLOCK_WERROR="${WERROR:-OFF}" \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_FIND_ROOT_PATH="$libraries" \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build build/arm --parallel "${JOBS:-$(nproc)}"
qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu build/arm/kernel_tests
