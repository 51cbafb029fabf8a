name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # With the libraries that rlstore is compared to, and the newest dependencies that those allow.
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run
      - run: make docs

  # Each of these makes environments of its own. Python 3.11 can't have the newest NumPy.
  installs:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-oldest, python: "3.11" }
          - { target: test-newest, python: "3.13" }
          - { target: test-install, python: "3.12" }
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}

  # The library's own tests, without the peers and Ray. Those that need POSIX skip on Windows.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install --editable ".[gym,minari]" hypothesis pettingzoo pytest pytest-xdist
      - run: >-
          python -m pytest --numprocesses auto --dist loadscope
          --ignore tests/bench --ignore tests/distributed --ignore tests/examples
