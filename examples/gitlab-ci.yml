stages: [preflight, train]

preflight:
  stage: preflight
  tags: [gpu]  # a runner with passwordless ssh to the hosts
  script:
    # The venv is at this path on every host.
    - |
      /opt/gpucheck/bin/gpucheck preflight --hostfile ci/hosts --policy ci/policy.toml \
        --junit preflight.xml --html preflight.html --json > preflight.json
  artifacts:
    when: always
    paths: [preflight.html, preflight.json]
    reports:
      junit: preflight.xml

train:
  stage: train
  tags: [gpu]
  script: ./train.sh
