# PPO on GSM8K, with a critic that starts from the same model.
extends: gsm8k_qwen3_0.6b.yaml
rollout:
  samples_per_prompt: 1
trainer:
  prompts_per_step: 512
  prompts_per_update: 128
algorithm:
  advantage: gae
critic:
  lr: 1e-5
  warmup_steps: 5
