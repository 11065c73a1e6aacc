# GRPO on grade-school arithmetic, small enough for one GPU.
model:
  path: Qwen/Qwen3-0.6B
data:
  train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  max_prompt_tokens: 512
  prompt_template: "{prompt}\nReason step by step, and put the final number in \\boxed{}."
  chat_template_kwargs: {enable_thinking: false}
reward:
  function: math
rollout:
  samples_per_prompt: 8
  max_response_tokens: 1024
trainer:
  steps: 100
  prompts_per_step: 64
  max_tokens_per_device: 16384
optim:
  lr: 1e-6
validation:
  every_steps: 20
  sets:
    gsm8k: {data: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet}
