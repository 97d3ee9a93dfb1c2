#!/usr/bin/env bash
# Installs what makes a release into build/release/venv.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/install-packages.sh binutils ca-certificates ccache git python3 python3-venv
[[ -x build/release/venv/bin/pip ]] || "$PYTHON" -m venv build/release/venv
build/release/venv/bin/python -m pip install --quiet --requirement tools/release/requirements.txt
