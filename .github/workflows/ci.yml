name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04 # For nvcc. The checks need no GPU.
    timeout-minutes: 180
    steps:
      - name: Install the system's packages
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends build-essential ca-certificates git libgomp1
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - name: Install actionlint, which make lint runs
        run: GOBIN=/usr/local/bin go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: .ci/run
