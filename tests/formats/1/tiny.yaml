model: {path: ./model}
data: {train: train.jsonl, max_prompt_tokens: 32}
reward: {function: "reward.py:compute_score"}
rollout: {samples_per_prompt: 4, max_response_tokens: 8}
trainer: {steps: 2, prompts_per_step: 4, prompts_per_update: 2}
algorithm: {loss: "loss.py:loss"}
optim: {lr: 3e-3}
validation: {sets: {held: {data: test.jsonl}}}
