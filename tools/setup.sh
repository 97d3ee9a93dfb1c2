#!/usr/bin/env bash
# Installs what is missing, and configures build/. The Makefile runs it with what it is for:
# `build`, `check` (also the quick tests) or `all` (also lint and the judges).
set -euo pipefail
cd "$(dirname "$0")/.."
purpose=$1

packages=(ca-certificates ccache cmake curl g++ libcli11-dev libflatbuffers-dev libfmt-dev
  libgmock-dev libgtest-dev libhwy-dev libjpeg-dev libopenmpi-dev libpng-dev
  libprotobuf-dev libpugixml-dev libtiff-dev libutf8proc-dev libwebp-dev libxxhash-dev
  libyaml-cpp-dev libzip-dev mold ninja-build nlohmann-json3-dev openmpi-bin protobuf-compiler
  python3 python3-venv zlib1g-dev)
[[ $purpose != all ]] || packages+=(chromium chromium-driver iproute2 time)
tools/install-packages.sh "${packages[@]}"

# A copy of each list marks it as installed. Python compiles the few modules that get imported.
install_requirements() {
  cmp -s "tools/$1" ".venv/$1" && return
  [[ -x .venv/bin/pip ]] || "$PYTHON" -m venv .venv
  .venv/bin/python -m pip install --quiet --no-compile "${@:2}" --requirement "tools/$1"
  cp "tools/$1" ".venv/$1"
}

install_requirements requirements-schema.txt --no-deps
[[ $purpose == build ]] || install_requirements requirements.txt
[[ $purpose != all ]] || install_requirements requirements-judges.txt
[[ $purpose != all ]] || install_requirements requirements-tidl.txt --no-warn-conflicts --upgrade --target .venv/tidl
[[ $purpose != all ]] || install_requirements requirements-openmpi.txt --no-warn-script-location --ignore-installed --prefix .venv/openmpi
site_packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
mkdir -p build
if [[ -n $TORCH_ROOT ]]; then
  TORCH_ROOT=$(realpath "$TORCH_ROOT")
  echo "$TORCH_ROOT" >build/torch-root
else
  rm -f build/torch-root
  [[ -f .venv/requirements-torch.txt ]] || echo "Downloading PyTorch (3 GB); TORCH_ROOT=DIR would use your own"
  install_requirements requirements-torch.txt
  if [[ $purpose == all ]]; then
    install_requirements requirements-torch-judges.txt
    install_requirements requirements-codecs.txt --no-deps
  fi
  TORCH_ROOT=$site_packages/torch
fi

options=("-DTORCH_ROOT=$TORCH_ROOT" "-DONNX_ROOT=$site_packages/onnx" "-DBITFLOCK_WERROR=$WERROR")
if [[ ! -f build/build.ninja || $(cat build/options 2>/dev/null) != "${options[*]}" ]]; then
  cmake -S . -B build -G Ninja "${options[@]}"
  echo "${options[*]}" >build/options
fi
