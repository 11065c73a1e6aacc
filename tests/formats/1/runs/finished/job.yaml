resources:
  accelerator: cpu
  nodes: 1
  devices_per_node: 1
  cpus_per_device: 1
  memory_per_device: '4096M'
  device_memory: null
  time: '0:30:00'
slurm:
  partition: null
  account: null
  qos: null
  constraint: null
  exclude: null
  gres: null
  warning_seconds: null
  python: null
  architecture: null
  extra: {}
container:
  runtime: none
  image: null
  mounts: []
  setup: []
network:
  interface: null
  join_seconds: 300.0
  ray_token: true
output: /tmp/baton-formats/runs
cache: null
env: {}
setup: []
max_device_hours: null
stall_minutes: 30.0
max_fruitless_attempts: 3
name: finished
config: /tmp/baton-formats/runs/finished/config.yaml
code:
- /tmp/baton-formats/runs/finished/frozen/code/7837e7732e2fc1bc/baton-formats/reward.py
- /tmp/baton-formats/runs/finished/frozen/code/7837e7732e2fc1bc/baton-formats/loss.py
requirements: []
