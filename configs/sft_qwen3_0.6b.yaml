# Supervised training on GSM8K's worked answers, as a warm start for RL.
extends: gsm8k_qwen3_0.6b.yaml
data:
  prompt_template: "{prompt}\nReason step by step, and put the final number after ####."
rollout:
  samples_per_prompt: null
trainer:
  steps: null
  data_epochs: 2
algorithm:
  loss: supervised
optim:
  lr: 1e-5
  schedule: cosine
  warmup_steps: 10
validation:
  every_steps: 100
