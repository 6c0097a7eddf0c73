# Every job is a make target, so each can be run at home. See CONTRIBUTING.md.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs

  test:
    name: ${{ matrix.targets }} on ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, torch, tensorflow]
        targets:
          - test-suite
          - test-oldest
          - test-middle
          - test-newest
          - test-keras-3.11.3 test-keras-3.12.4 test-keras-3.14.1 test-keras-3.15.1
          - test-third-party test-keras-slice
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is `python3`.
          python-version: |
            3.13
            3.12
            3.11
      - run: make ${{ matrix.targets }} BACKENDS=${{ matrix.backend }} DEEP=yes

  nightly:
    name: keras-nightly on ${{ matrix.backend }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, torch, tensorflow]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-keras-nightly BACKENDS=${{ matrix.backend }}

  all:
    name: test-all on ${{ matrix.backend }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, torch, tensorflow]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.12
            3.11
      - run: make test-all BACKENDS=${{ matrix.backend }}
