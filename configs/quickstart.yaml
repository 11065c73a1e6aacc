# Teaches a 135M model to answer "Calculate a + b." within 12 tokens. It can add already; it learns to be brief.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: generated://addition/train
  max_prompt_tokens: 64
reward:
  function: math
rollout:
  samples_per_prompt: 4
  max_response_tokens: 12
trainer:
  steps: 20
  prompts_per_step: 4
  max_tokens_per_device: 1024
optim:
  lr: 1e-5
validation:
  every_steps: 10
  sets:
    addition: {data: generated://addition/test}
