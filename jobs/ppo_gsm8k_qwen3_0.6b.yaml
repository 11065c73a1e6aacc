# PPO on GSM8K, on one accelerator.
name: ppo-gsm8k-qwen3-0.6b
config: ../configs/ppo_gsm8k_qwen3_0.6b.yaml
resources: {nodes: 1, devices_per_node: 1, time: "4:00:00"}
