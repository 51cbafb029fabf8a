name: Dashboard

on:
  push:
    branches: [main]
  schedule:
    - cron: "0 3 * * 1,4" # GitHub drops a cache, and so the results, after a week without use
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: dashboard

jobs:
  gpu:
    if: vars.GPU_RUNNER == 'true' # without such a runner the job would wait for a day
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/cache@v5 # the commit of the last run, so that none in between goes unseen
        with:
          path: last-commit
          key: gpu-commit-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gpu-commit-
      - run: python -m venv .venv && .venv/bin/pip install -e ".[dev]"
      - run: .venv/bin/python -m asv_bench.gpu --base "$(cat last-commit || echo HEAD^)" --output gpu
        continue-on-error: true # a slowdown or a crash is for the site to show
      - run: git rev-parse HEAD > last-commit
      - uses: actions/upload-artifact@v7
        with:
          name: gpu
          path: gpu
          if-no-files-found: error
          overwrite: true

  build:
    needs: gpu
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    outputs:
      site: ${{ steps.site.outcome }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - id: results
        uses: actions/cache/restore@v5
        with:
          path: .asv/results
          key: asv-results-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: asv-results-
      - run: pip install -e ".[bench]"

      - if: needs.gpu.result == 'success'
        uses: actions/download-artifact@v7
        with:
          name: gpu
          path: gpu
      - if: needs.gpu.result == 'success'
        run: python -m asv_bench.dashboard --publish-only --add gpu
        continue-on-error: true
      - run: python -m asv_bench.peers --quick --record peers.json
        timeout-minutes: 25
        continue-on-error: true
      - run: python -m asv_bench.dashboard --publish-only --add peers.json
        continue-on-error: true
      # One name, since the runners' CPUs differ. A crash fails the run, but is published first.
      - run: python -m asv_bench.dashboard --last 5 --machine github
        timeout-minutes: 80

      - if: ${{ always() && steps.results.outcome == 'success' }}
        uses: actions/cache/save@v5
        with:
          path: .asv/results
          key: ${{ steps.results.outputs.cache-primary-key }}
      - id: site
        if: ${{ !cancelled() && hashFiles('.asv/html/index.html') }}
        uses: actions/upload-pages-artifact@v5
        with:
          path: .asv/html

  publish:
    needs: build
    if: ${{ !cancelled() && needs.build.outputs.site == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
