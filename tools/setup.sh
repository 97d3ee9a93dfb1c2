#!/usr/bin/env bash
# Installs what the build and the tests need, and configures build/. The Makefile runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/install-packages.sh ca-certificates ccache chromium chromium-driver cmake curl g++ iproute2 libcli11-dev libfmt-dev libgmock-dev libgtest-dev \
  libhwy-dev libjpeg-dev libonnx-dev libopenmpi-dev libpng-dev libprotobuf-dev libpugixml-dev \
  libtiff-dev libutf8proc-dev libwebp-dev libxxhash-dev libyaml-cpp-dev libzip-dev mold ninja-build nlohmann-json3-dev \
  openmpi-bin python3 python3-venv time zlib1g-dev

# A copy of each list marks it as installed.
install_requirements() {
  cmp -s "tools/$1" ".venv/$1" && return
  .venv/bin/python -m pip install --quiet "${@:2}" --requirement "tools/$1"
  cp "tools/$1" ".venv/$1"
}

[[ -x .venv/bin/pip ]] || "$PYTHON" -m venv .venv
install_requirements requirements.txt
mkdir -p build
if [[ -n $TORCH_ROOT ]]; then
  TORCH_ROOT=$(realpath "$TORCH_ROOT")
  echo "$TORCH_ROOT" >build/torch-root
else
  rm -f build/torch-root
  [[ -f .venv/requirements-torch.txt ]] || echo "Downloading PyTorch (3 GB); TORCH_ROOT=DIR would use your own"
  install_requirements requirements-torch.txt
  install_requirements requirements-codecs.txt --no-deps
  TORCH_ROOT=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
fi

options=("-DTORCH_ROOT=$TORCH_ROOT" "-DBITFLOCK_WERROR=$WERROR")
if [[ ! -f build/build.ninja || $(cat build/options 2>/dev/null) != "${options[*]}" ]]; then
  cmake -S . -B build -G Ninja "${options[@]}"
  echo "${options[*]}" >build/options
fi
