# Supervised training on GSM8K, on one accelerator.
name: sft-qwen3-0.6b
config: ../configs/sft_qwen3_0.6b.yaml
resources: {nodes: 1, devices_per_node: 1, time: "1:00:00"}
