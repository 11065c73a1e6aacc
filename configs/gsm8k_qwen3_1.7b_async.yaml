# GRPO on GSM8K, with one device that samples while the other trains.
extends: gsm8k_qwen3_0.6b.yaml
model:
  path: Qwen/Qwen3-1.7B
rollout:
  devices: 1
trainer:
  mode: one_step_off
