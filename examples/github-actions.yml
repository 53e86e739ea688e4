# Findings appear as annotations and in the step summary, with no further flag.
name: train
on: workflow_dispatch

jobs:
  train:
    runs-on: [self-hosted, gpu]  # with passwordless ssh to the hosts
    steps:
      - uses: actions/checkout@v4
      - name: Check the cluster
        # The venv is at this path on every host.
        run: |
          /opt/gpucheck/bin/gpucheck preflight --hostfile ci/hosts --policy ci/policy.toml \
            --html preflight.html --json > preflight.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: preflight
          path: preflight.*
      - run: ./train.sh
