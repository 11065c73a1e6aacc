# DAPO with responses of up to 20k tokens, on 16 accelerators.
name: dapo-qwen3-14b
config: ../configs/dapo_qwen3_14b.yaml
resources: {nodes: 2, devices_per_node: 8, time: "24:00:00"}
