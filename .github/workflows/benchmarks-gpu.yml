# Runs the pull request's code on a self-hosted runner, so it runs only at the moment a maintainer
# adds the label "gpu". To cover later pushes, remove the label and add it again.
name: GPU benchmarks

on:
  pull_request:
    types: [labeled]

permissions:
  contents: read

jobs:
  compare:
    if: github.event.label.name == 'gpu'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2 # the pull request merged into its base, and the two parents
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m venv .venv && .venv/bin/pip install -e ".[dev]"
      - run: .venv/bin/python -m asv_bench.gpu --base HEAD^1 --head HEAD --output report
      - if: ${{ !cancelled() }}
        run: cat report/compare.md report/peers.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: report
