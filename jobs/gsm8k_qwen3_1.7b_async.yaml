# GRPO on GSM8K, one step off-policy, on two accelerators.
name: gsm8k-qwen3-1.7b-async
config: ../configs/gsm8k_qwen3_1.7b_async.yaml
resources: {nodes: 1, devices_per_node: 2, time: "4:00:00"}
