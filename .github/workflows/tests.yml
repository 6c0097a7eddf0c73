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
  each-push:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target:
          - lint
          - test-oldest
          - test-suite BACKENDS=jax
          - test-suite BACKENDS=torch
          - test-suite BACKENDS=tensorflow
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, torch, tensorflow]
        target: [test-all, test-nightly, keras-tests]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is `python3`.
          python-version: |
            3.13
            3.12
            3.11
      - run: make ${{ matrix.target }} BACKENDS=${{ matrix.backend }}
