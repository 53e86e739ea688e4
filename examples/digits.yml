# gpucheck train examples/digits.yml
# Needs no download and no GPU.
job_conf:
  dialect: pyramidfl
  data_set: digits
  model: mlp
  num_clients: 40
  dirichlet_alpha: 0.5  # lower is less alike
  filter_less: 8
  num_participants: 8
  sample_mode: oort
  rounds: 60
  eval_interval: 5
  local_steps: 10
  batch_size: 8
  learning_rate: 0.02
