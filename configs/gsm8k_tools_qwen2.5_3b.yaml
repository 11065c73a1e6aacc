# verl's multi-turn recipe: GRPO on GSM8K, with a tool that checks an answer. See docs/recipes.md.
model:
  path: Qwen/Qwen2.5-3B-Instruct
data:
  train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  max_prompt_tokens: 1024
  system_prompt: Solve the problem step by step. Check your answer with the tool before you give it as final.
  prompt_template: "{prompt}\nEnd with the final number, after ####."
episode:
  tools:
    check_answer: tools/check_answer.py:check_answer
  max_turns: 5
  # Several checks in one turn would reward guessing.
  max_parallel_calls: 1
reward:
  function: math
rollout:
  samples_per_prompt: 16
  max_response_tokens: 1024
  tensor_parallel: 2
trainer:
  data_epochs: 15
  prompts_per_step: 256
algorithm:
  advantage: grpo
  kl: {coefficient: 0.001, estimator: k3}
optim:
  lr: 1e-6
validation:
  every_steps: 20
  sets:
    gsm8k: {data: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet}
