# DAPO on DAPO-Math-17k, on 8 accelerators.
name: dapo-qwen3-4b
config: ../configs/dapo_qwen3_4b.yaml
resources: {nodes: 1, devices_per_node: 8, time: "24:00:00"}
