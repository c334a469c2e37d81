name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.script }}
    strategy:
      fail-fast: false
      matrix:
        script: [scripts/test, scripts/check-install, scripts/check-upgrade, scripts/check-32-bit]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # Debian, because two of the servers come from its packages. Some tests mount file systems or start containerd.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: rustup component add clippy rustfmt
      - if: matrix.script == 'scripts/check-32-bit'
        run: apt-get update && apt-get install -y gcc-multilib && rustup target add i686-unknown-linux-gnu
      - run: git config --global --add safe.directory '*'
      - run: ${{ matrix.script }}
