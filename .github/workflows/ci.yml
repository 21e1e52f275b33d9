name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # The scripts take from conda-forge what Ubuntu lacks.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # It comes first, since a test uses the compiler that it fetches.
      - run: scripts/rust-kernel --check
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      matrix:
        include:
          - { python: "3.10", tests: wheel }
          - { python: "3.11", tests: wheel }
          # Its wheel serves all later versions. The ways that compile are tested once, here.
          - { python: "3.12", tests: test }
    env:
      HEADRACE_DIST: ${{ github.workspace }}/build/dist
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/wheel
      - run: scripts/test-install -k ${{ matrix.tests }}
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: build/dist
          if-no-files-found: error

  debian-package:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: scripts/build && cmake --build build --target package
      - run: sudo apt-get install ./build/headrace_*.deb && headrace selftest
      - uses: actions/upload-artifact@v4
        with:
          name: debian-package
          path: build/headrace_*.deb
          if-no-files-found: error

  fresh-system:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo scripts/fresh-root
