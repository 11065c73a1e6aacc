# The same run as recipe.sh.
_wandb:
  value: {cli_version: 0.21.0, t: {"1": [1, 11]}}
actor_rollout_ref:
  value:
    actor:
      clip_ratio: 0.2
      clip_ratio_high: 0.28
      clip_ratio_low: 0.2
      optim: {lr: 2e-06, warmup_style: null}
      ppo_micro_batch_size_per_gpu: 4
      ppo_mini_batch_size: 24
      use_kl_loss: true
    model: {path: Qwen/Qwen3-0.6B, lora_rank: 0, lora_alpha: 16}
    rollout: {"n": 6, top_p: 0.9, tensor_model_parallel_size: 1}
algorithm:
  desc: null
  value: {adv_estimator: grpo, lam: 1}
critic:
  value: {enable: null, optim: {lr: 1e-05}}
data:
  value:
    max_prompt_length: 768
    max_response_length: 3072
    train_batch_size: 96
    train_files: [sums/a.parquet, sums/b.parquet]
    val_files: sums/test.parquet
trainer:
  value:
    experiment_name: sums-Qwen3-0.6B
    house_rule: 7
    logger: [console, wandb]
    n_gpus_per_node: 4
    nnodes: 2
    total_training_steps: 40
