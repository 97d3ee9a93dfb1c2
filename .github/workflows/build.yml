# This workflow has never run on GitHub. actionlint accepts it, and the commands that it calls have run.
name: build
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  arm:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - run: tools/install-packages.sh make
      - run: make WERROR=ON test-arm

  dist:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: [test, arm]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - name: Make room for six releases of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
