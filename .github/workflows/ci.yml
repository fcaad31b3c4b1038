name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      runner:
        description: Label of a Linux runner with a GPU, rustup and the Vulkan validation layer
        default: gpu
      require:
        description: Back ends whose tests may not skip
        default: vulkan,wgpu

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep line endings as committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
        with:
          # `cargo xtask package` depends on the checkout by its git URL.
          fetch-depth: 0
      # The oldest supported version: it proves `rust-version`, and new lints arrive only by choice.
      - name: Install Rust
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component rustfmt,clippy --no-self-update
          rustup default "$version"
      - name: Check that the lock file is current
        run: cargo fetch --locked
      - uses: Swatinem/rust-cache@v2
      - name: Install micromamba
        if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      # `.ci/run` installs ruff and mypy with it.
      - name: Install Python
        if: runner.os == 'Linux'
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Lint and test, on the software Vulkan device
        if: runner.os == 'Linux'
        run: .ci/run
      - name: Lint and test
        if: runner.os != 'Linux'
        run: cargo xtask ci

  gpu:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    env:
      MILLPOND_REQUIRE: ${{ inputs.require }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal --no-self-update
      - run: cargo +stable run --locked -- devices
      - run: cargo +stable xtask test
