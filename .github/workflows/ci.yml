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
  # Lint, the sanitizers, Clang and the emulated machines, whose script needs Debian.
  everything:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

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
      - run: make test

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
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.architecture == 's390x'
        uses: docker/setup-qemu-action@v3
        with:
          platforms: s390x
      - run: pipx run 'cibuildwheel>=4,<5' --archs ${{ matrix.architecture }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.architecture }}
          path: wheelhouse/*.whl
