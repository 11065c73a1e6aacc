# The 8B recipe on a mixture of experts.
extends: dapo_qwen3_8b.yaml
model:
  path: Qwen/Qwen3-30B-A3B-Base
rollout:
  tensor_parallel: 4
trainer:
  # 64 sequences an update, so that each of the 16 pairs of devices has several.
  prompts_per_step: 64
  prompts_per_update: 4
algorithm:
  # In bf16, sampler and learner sometimes choose other experts for a token.
  importance: {level: token}
