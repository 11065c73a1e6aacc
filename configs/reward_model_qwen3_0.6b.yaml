# GRPO on GSM8K, where a reward model's opinion is added to the answer's score.
extends: gsm8k_qwen3_0.6b.yaml
reward:
  model: {path: Skywork/Skywork-Reward-V2-Qwen3-0.6B, weight: 0.05}
