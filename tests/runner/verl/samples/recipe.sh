#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --partition=big
#SBATCH -t 06:00:00
set -euo pipefail
export TOKENIZERS_PARALLELISM=false

size=${SIZE:-small}
case "$size" in
  small | tiny) model=Qwen/Qwen3-0.6B split=1 ;;
  *)            model=Qwen/Qwen3-32B  split=4 ;;
esac
answer_tokens=$((3 * 1024))
batch=96

SIZES=(
  data.max_prompt_length=768      # the longest has 701
  data.max_response_length=$answer_tokens
  data.train_batch_size=$batch
  actor_rollout_ref.actor.ppo_mini_batch_size=$((batch / 4))
)
if [[ $batch -gt 64 && -z "${NO_KL:-}" ]]; then
  SIZES+=(actor_rollout_ref.actor.use_kl_loss=True)
fi

python3 prepare.py --out sums | tee prepare.log
srun python3 -m verl.trainer.main_ppo "${SIZES[@]}" \
  algorithm.adv_estimator=grpo \
  data.train_files="['sums/a.parquet', 'sums/b.parquet']" \
  data.val_files=sums/test.parquet \
  actor_rollout_ref.model.path="$model" \
  actor_rollout_ref.actor.optim.lr=2e-6 \
  actor_rollout_ref.actor.clip_ratio_high=0.28 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \
  actor_rollout_ref.rollout.n=6 \
  actor_rollout_ref.rollout.top_p=0.9 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=$split \
  +trainer.house_rule=7 \
  trainer.logger='["console","wandb"]' \
  trainer.experiment_name="sums-${model##*/}" \
  trainer.nnodes=$SLURM_NNODES trainer.n_gpus_per_node=4 \
  trainer.total_training_steps=40 "$@" 2>&1 | tee train.log
