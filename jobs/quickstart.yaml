# A first run, on two CPU cores in a few minutes.
config: ../configs/quickstart.yaml
resources: {accelerator: cpu, devices_per_node: 1, memory_per_device: 7G, time: "1:00:00"}
