name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Every job of .ci/run, which needs Debian.
  everything:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: CASES=0 .ci/run

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test SLOW=1

  # A user's path on Windows, with the compiler that pip fetches.
  windows:
    runs-on: windows-2025
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - run: python "$GITHUB_WORKSPACE/.ci/check_installed.py"
        shell: bash
        working-directory: ${{ runner.temp }}

  sdist:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # On Linux, both manylinux and musllinux. pyproject.toml chooses the Pythons.
  wheels:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, architecture: x86_64 }
          - { os: ubuntu-24.04-arm, architecture: aarch64 }
          - { os: ubuntu-24.04, architecture: s390x }
          - { os: macos-15, architecture: arm64 }
          - { os: macos-15-intel, architecture: x86_64 }
          - { os: windows-2025, architecture: AMD64 }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.architecture == 's390x'
        uses: docker/setup-qemu-action@v3
        with:
          platforms: s390x
      - run: pipx run 'cibuildwheel>=4,<5' --archs ${{ matrix.architecture }}
        shell: bash
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.architecture }}
          path: wheelhouse/*.whl
