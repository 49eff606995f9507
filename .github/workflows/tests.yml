name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # PyPI's builds of PyTorch for Linux bring gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

defaults:
  run:
    shell: bash

jobs:
  everything:
    name: Lint and the whole quick suite
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libomp5
      - run: make test

  systems:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}, PyTorch ${{ matrix.torch }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15, ubuntu-24.04-arm]
        python: ["3.12"]
        torch: ["2.13.0"]
        include:
          - {system: ubuntu-24.04, python: "3.11", torch: "2.7.1"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install torch==${{ matrix.torch }} . pytest pytest-xdist hypothesis expecttest
      - run: pip install scipy pandas xarray "dask[array]"
      - run: anynorm info
      - name: Kernels, threads, the cache and autograd
        run: >
          pytest -n auto --dist worksteal -k "not triton"
          tests/{arrays,bench,contract,cpu,dispatch,package,plan,released,systems,zscore}
          tests/torch/test_compat.py tests/torch/autograd/test_{derivatives,training}.py
          tests/torch/fallback/test_masked.py
      - run: anynorm bench --quick cache --peers eager
      - name: The C library
        env:
          CC: ${{ runner.os == 'Windows' && 'gcc' || 'cc' }}
        run: |
          anynorm export -o build --norm group
          "$CC" examples/group_norm.c -Ibuild -Lbuild -lanynorm -lm -o build/group_norm
          build/group_norm
