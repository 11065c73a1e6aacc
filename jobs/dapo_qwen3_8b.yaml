# DAPO with responses of up to 20k tokens, on 8 accelerators.
name: dapo-qwen3-8b
config: ../configs/dapo_qwen3_8b.yaml
resources: {nodes: 1, devices_per_node: 8, time: "24:00:00"}
