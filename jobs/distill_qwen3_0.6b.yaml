# On-policy distillation on GSM8K, on one accelerator.
name: distill-qwen3-0.6b
config: ../configs/distill_qwen3_0.6b.yaml
resources: {nodes: 1, devices_per_node: 1, time: "4:00:00"}
