# PyramidFL's layout. Change the hosts and paths.
ps_ip: gpu01  # only orders the hosts

worker_ips:
  - gpu01:[2,2]  # processes on each GPU
  - gpu02:[2,2]

python_path: /opt/gpucheck/bin

auth:
  ssh_user: ""
  ssh_private_key: ~/.ssh/id_ed25519

setup_commands:
  - export NCCL_SOCKET_IFNAME=eno1  # optional: without it, gpucheck finds the network

job_conf:
  - log_path: ~/experiments
  - job_name: openimage
  - data_set: openImg
  - data_dir: /data/openImg
  - data_mapfile: /data/openImg/clientDataMap
  - client_path: /data/device_info/client_device_capacity
  - user_trace: /data/device_info/client_behave_trace
  - model: shufflenet_v2_x2_0
  - total_worker: 100
  - epochs: 1000
  - eval_interval: 10
  - filter_less: 30
  - batch_size: 16
  - upload_epoch: 20
  - gradient_policy: yogi
  - sample_mode: oort
  - round_penalty: 2.0
  - pacer_delta: 10
  - enable_adapt_local_epoch: True
  - adaptive_epoch_beta: 0.5
  - enable_dropout: True
