# GRPO on GSM8K with a reward model, on one accelerator.
name: reward-model-qwen3-0.6b
config: ../configs/reward_model_qwen3_0.6b.yaml
resources: {nodes: 1, devices_per_node: 1, time: "4:00:00"}
