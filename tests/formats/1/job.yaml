
name: tiny
config: tiny.yaml
output: runs
resources: {accelerator: cpu, cpus_per_device: 1, memory_per_device: 4G, time: 30}
