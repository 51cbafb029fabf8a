# Runs the pull request's code, so it gets no token that can write. "Benchmark comment" posts it.
name: Benchmarks

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2 # the pull request merged into its base, and the two parents
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -e ".[bench]"
      - run: python -m asv_bench.compare --base HEAD^1 --head HEAD --limit 1800 --output report/compare.md
      - if: ${{ !cancelled() }}
        run: cat report/compare.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: report
