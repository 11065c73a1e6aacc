# The 8B recipe on the larger model.
extends: dapo_qwen3_8b.yaml
model:
  path: Qwen/Qwen3-14B-Base
trainer:
  sequence_parallel: 2
