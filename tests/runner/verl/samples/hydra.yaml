# The same run as recipe.sh.
hydra:
  searchpath: [pkg://verl.trainer.config]
defaults:
  - ppo_trainer
  - _self_
data:
  train_files: [sums/a.parquet, sums/b.parquet]
  val_files: sums/test.parquet
  max_prompt_length: 768
  max_response_length: ${actor_rollout_ref.rollout.response_length}
  train_batch_size: 96
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  model:
    path: Qwen/${oc.env:SAMPLE_MODEL,Qwen3-0.6B}
  actor:
    ppo_mini_batch_size: 24
    ppo_micro_batch_size_per_gpu: 4
    use_kl_loss: yes
    clip_ratio_high: 0.28
    optim: {lr: 2e-6}
  rollout:
    n: 6
    top_p: 0.9
    response_length: 3072
    tensor_model_parallel_size: 1
trainer:
  house_rule: 7
  logger: [console, wandb]
  experiment_name: sums-Qwen3-0.6B
  nnodes: 2
  n_gpus_per_node: 4
  total_training_steps: 40
