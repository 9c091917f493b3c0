name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run --reftrain-report=report
      - if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report-cpu
          path: report

  gb200:
    # Not for pull requests, whose code would run on your own machine. Set the variable once you have such a runner.
    if: ${{ github.event_name != 'pull_request' && vars.HAS_GB200_RUNNER == 'true' }}
    runs-on: [self-hosted, gb200]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Install beside the machine's torch and Transformer Engine
        run: |
          python3 -m venv --system-site-packages .venv
          .venv/bin/python -m pip install .
      - run: .venv/bin/python -m pytest reftrain/conformance -m gb200 --basetemp="$RUNNER_TEMP/runs" --reftrain-report=report
      - if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report-gb200
          path: report
