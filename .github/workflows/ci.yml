name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: actionlint
      - run: .ci/run

  compile:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make compile WORKERS=auto

  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make setup
      - name: Measure the base and the pull request alternately
        shell: bash
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: make --silent perf-gate ARGS=--markdown | tee -a "$GITHUB_STEP_SUMMARY"

  dashboard:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # so that a range of commits can list them
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make dashboard
      - uses: actions/upload-artifact@v4
        with:
          name: dashboard
          path: build/dashboard.html
          if-no-files-found: error
