"""The keys of a config file. The docstring of each key is its entry in docs/reference.md."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, WrapValidator, field_validator

from trainer.config.algorithms import SUPERVISED, advantage_spec, loss_spec
from trainer.config.aux_models import AuxModelConfig, CriticConfig, DistillationConfig, RewardModelConfig
from trainer.config.engines import NATIVE, choose_engine
from trainer.config.episodes import EpisodeConfig
from trainer.config.fields import (
    CodeReference,
    DataReference,
    FunctionReference,
    Many,
    ModelReference,
    Named,
    Options,
    Section,
    data_reference,
    text_as,
)
from trainer.config.judge import JUDGE, JudgeConfig
from trainer.config.rollout import PLAIN_SAMPLING, RolloutConfig
from trainer.config.trainer import TrainerConfig

Fraction = Annotated[float, Field(ge=0, le=1)]
DataFiles = Annotated[Many[DataReference], Field(min_length=1)]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k3+"]
LoraTarget = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """The rank of the LoRA adapter. If set, only the adapter is trained and the base model is frozen."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha: the adapter's output is scaled by `alpha / rank`. Defaults to twice the rank."""
    targets: Annotated[Many[LoraTarget], Field(min_length=1)] | None = None
    """The names of the linear modules that get an adapter, such as `q_proj`. Defaults to the projections of the model's
    attention, recurrent layers and MLPs. In a mixture of experts, the MLPs get none."""


class ModelConfig(Section):
    path: ModelReference
    """The model to train: a name on the Hugging Face Hub, or a local folder with safetensors weights."""
    revision: str = "main"
    """The branch, tag or commit to download, if `path` is a name on the Hub."""
    trust_remote_code: bool = False
    """Whether Python code that comes with a model may run. Also applies to the critic, reward model and teachers."""
    packing: bool | None = None
    """Whether sequences are packed into one row. By default they are, if packing is known to be exact for the model's
    type. `false` runs one sequence at a time through the model's own forward pass. `true` packs other model types too,
    but the run fails at startup if packing changes the model's outputs. This key also applies to the critic and
    teachers, and doesn't affect the result."""
    vision: bool = False
    """Whether the model's vision tower is loaded. Baton sets this to true if the data has [images](vision.md). Set it
    yourself only if all the images come from tools, an environment or an agent."""
    train_vision: bool = False
    """Whether the vision tower and its projector are trained too. By default they are frozen."""
    train_routers: bool = True
    """Whether the routers of a mixture of experts are trained. If false, they are frozen."""
    qat: Literal["int4"] | None = None
    """[Quantization-aware training](models.md#quantization-aware-training): the layers compute with their weights
    rounded to 4 bits, so that `export --dtype int4` loses nothing. It needs the `torchao` package."""
    lora: LoraConfig = LoraConfig()


class WeightedData(Section):
    path: DataFiles
    """One or more files, Hub addresses or generators."""
    weight: PositiveFloat = 1.0
    """This entry's share of the prompt stream, relative to the other entries."""


def _training_entry(value: Any, _: object) -> str | WeightedData:
    """Validates an entry of `data.train`.

    This replaces pydantic's validation of the union, which would report each error once for every member type.
    """
    return WeightedData.model_validate(value) if isinstance(value, dict | WeightedData) else data_reference(value)


class DataConfig(Section):
    train: Annotated[Many[Annotated[WeightedData | str, WrapValidator(_training_entry)]], Field(min_length=1)]
    """The training data: one or more files, addresses on the Hub or generators. Entries of the form
    `{path: FILE, weight: 3}` make a [mixture](data.md#mixtures)."""
    curriculum: FunctionReference | None = None
    """A [curriculum](curricula.md), which chooses the next prompts from the results of earlier steps: `retire_solved`,
    or a custom one as `FILE.py:CLASS`."""
    curriculum_kwargs: Options = Field(default_factory=dict)
    """Keyword arguments for the curriculum."""
    max_prompt_tokens: PositiveInt = 1024
    """The maximum prompt length. It includes the tokens that the chat template adds, and the tokens of images. Longer
    training prompts are dropped and reported."""
    prompt_column: str | None = None
    """The column that holds the prompt. Only needed if its name is not detected."""
    answer_column: str | None = None
    """The column that holds the ground truth, or `none` if there is no ground truth. Only needed if its name is not
    detected."""
    image_column: str | None = None
    """The column that holds a row's images. Only needed if it is not named `images` or `image`."""
    max_image_tokens: PositiveInt | None = None
    """The maximum number of tokens for one image. A larger image is scaled down. By default, the limit is that of the
    model's processor."""
    processor_kwargs: Options = Field(default_factory=dict)
    """Overrides for the settings of the model's image processor, such as `do_image_splitting`."""
    prompt_template: str | None = None
    """A template that wraps the last user message. `{prompt}` is replaced by that message."""
    system_prompt: str | None = None
    """A system message that is added to each row that has none."""
    chat_template_kwargs: Options = Field(default_factory=dict)
    """Keyword arguments for the chat template, such as Qwen3's `enable_thinking`."""
    fold_repeats: bool = True
    """Whether to drop duplicate rows: those with the same prompt, answer, `data_source` and `extra_info`."""
    shuffle: bool = True
    """Whether to shuffle the data for each epoch, based on `seed`. If false, the rows are used in file order."""

    @property
    def train_files(self) -> list[str]:
        return [file for entry in self.train for file in ([entry] if isinstance(entry, str) else entry.path)]

    @property
    def mixture(self) -> list[tuple[int, float]]:
        """`(number of files, weight)` for each entry of `train`. The list is empty if every entry is a plain path."""
        if all(isinstance(entry, str) for entry in self.train):
            return []
        return [(1, 1.0) if isinstance(entry, str) else (len(entry.path), entry.weight) for entry in self.train]


class RewardFunction(Section):
    function: FunctionReference = "math"
    """The reward function: `math`, `code`, `none`, or a custom one as `FILE.py:FUNCTION`."""
    kwargs: Options = Field(default_factory=dict)
    """Extra keyword arguments for the reward function."""


class RewardTerm(RewardFunction):
    function: FunctionReference
    """The term's reward function. `TERM: FUNCTION` is short for `TERM: {function: FUNCTION}`."""
    weight: float = 1.0
    """The factor by which the term's score is multiplied. At 0, the score is only logged."""
    sources: Many[str] = Field(default_factory=list)
    """The term applies only to rows with one of these `data_source` values. By default it applies to all rows."""


class RewardConfig(RewardFunction):
    by_source: Named[Annotated[RewardFunction, text_as("function")]] = Field(default_factory=dict)
    """Maps a `data_source` to the reward function for its rows. All other rows use `function`."""
    terms: Named[Annotated[RewardTerm, text_as("function")]] = Field(default_factory=dict)
    """More reward functions, by name. Their weighted scores are added to the reward, and each is logged."""
    model: RewardModelConfig = RewardModelConfig()
    judge: JudgeConfig = JudgeConfig()
    overlong_buffer_tokens: NonNegativeInt = 0
    """The length of DAPO's overlong buffer. The length penalty starts this many tokens before
    `rollout.max_response_tokens`, and grows linearly from 0 to `overlong_penalty`. 0 turns the penalty off."""
    overlong_penalty: PositiveFloat = 1.0
    """The penalty that is subtracted from the reward of a response of the maximum length."""
    workers: Annotated[PositiveInt, Field(le=10_000)] | None = None
    """The number of processes that run the reward function. Defaults to half of the first node's cores, up to 16. If
    this key is not set, a non-async reward function that connects to a service gets up to 32 extra processes."""
    retries: NonNegativeInt = 3
    """How many times a reward call is retried if it raises an exception. The wait starts at 1 second and doubles, up to
    60 seconds. If the last retry fails too, the run saves a checkpoint and the attempt ends."""
    timeout_seconds: PositiveFloat = 10.0
    """The time limit for scoring one response. Time spent waiting for a free worker doesn't count. The `code` reward
    and functions that call the judge get more time, since they have limits of their own."""
    memory_gb: PositiveFloat = 4.0
    """The memory limit of each reward worker."""
    timeout_score: float | None = None
    """The score of a response whose scoring exceeds the time or memory limit. Defaults to 0, except that the `math`
    reward uses its `wrong_score` option."""
    special_tokens: bool = False
    """Whether a custom reward function or environment gets the response with its special tokens. The final end token
    is always left out."""
    trial: bool = True
    """Whether `check` and `submit` call the reward functions on a few rows of the data, before the job is queued."""


class KlConfig(Section):
    coefficient: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference model, which is the starting model. At 0, no reference model
    is loaded, unless a custom loss or estimator asks for it."""
    apply_to: Literal["loss", "reward"] = "loss"
    """Where the KL term goes: `loss` adds it to the loss, and `reward` subtracts it from each token's reward."""
    estimator: KlEstimator = "k3"
    """The KL estimator: `k1`, `k2`, `k3` or `abs`. There are also `k1+` and `k3+`, which have the values of `k1` and
    `k3` but the gradient of `k2`."""
    target: PositiveFloat | None = None
    """The target KL divergence per token. If set, the coefficient is adapted to approach it."""
    horizon_responses: PositiveInt = 10_000
    """How slowly the coefficient adapts to `target`. It changes by at most about 20% over this many responses."""


class ImportanceConfig(Section):
    level: Literal["auto", "off", "token", "sequence"] = "auto"
    """Truncated importance sampling (TIS), which weights the loss by the ratio of the learner's probability to the
    sampler's. The ratio is taken per `token` or per `sequence`, and `off` disables the weighting. `auto` means `token`
    if the run is off-policy or the samplers are quantized, and `off` otherwise."""
    cap: PositiveFloat = 2.0
    """The value at which importance weights are truncated."""
    normalize: bool = False
    """Whether to scale the importance weights of each mini-batch to a mean of 1."""


class AlgorithmConfig(Section):
    advantage: FunctionReference = "grpo"
    """The advantage estimator: `grpo`, `dr_grpo`, `rloo`, `reinforce_plus_plus`, `reinforce_plus_plus_baseline`,
    `remax`, `gae` (which trains a critic), or a custom one as `FILE.py:FUNCTION`."""
    loss: FunctionReference = "ppo_clip"
    """The policy loss: `ppo_clip`, `gspo`, `cispo`, `clip_cov`, `kl_cov`, or a custom one as `FILE.py:FUNCTION`.
    `supervised` is SFT: it trains on the responses in the data, instead of sampling responses."""
    filter: CodeReference | None = None
    """A function, as `FILE.py:FUNCTION`, that decides which groups are trained on. The function is used instead of
    dynamic sampling's accuracy test. New prompts are sampled to replace the dropped groups."""
    kwargs: Options = Field(default_factory=dict)
    """Keyword arguments for the custom estimator, loss and filter. Each function gets only the arguments that it
    accepts."""
    aggregation: Aggregation = "token-mean"
    """How the token losses of a mini-batch are reduced to one number: `token-mean`, `token-sum`, `seq-mean-token-sum`,
    `seq-mean-token-mean` or `seq-mean-token-sum-norm`."""
    clip_low: Fraction = 0.2
    """The lower clip range: the probability ratio is clipped below at `1 - clip_low`."""
    clip_high: NonNegativeFloat = 0.2
    """The upper clip range: the probability ratio is clipped above at `1 + clip_high`."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """For `ppo_clip`, the dual-clip bound: the cap on the probability ratio where the advantage is negative."""
    cov_fraction: Annotated[float, Field(gt=0, le=1)] = 0.0002
    """For `clip_cov` and `kl_cov`, the fraction of a mini-batch's tokens that are selected by their covariance."""
    cov_bounds: tuple[float, float] = (1.0, 5.0)
    """For `clip_cov`, the lower and upper bound on the covariance of the tokens that can be selected."""
    cov_kl_coefficient: NonNegativeFloat = 0.1
    """For `kl_cov`, the weight of the KL penalty on the selected tokens."""
    gamma: Fraction = 1.0
    """For `reinforce_plus_plus` and `gae`, the discount factor per token."""
    gae_lambda: Fraction = 1.0
    """For `gae`, GAE's lambda. At 1, the advantage is the return minus the critic's value. Lower values bootstrap more
    from the critic."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The entropy coefficient: the entropy is multiplied by this and subtracted from the loss."""
    router_replay: bool = False
    """Whether the learner sends each token to the [experts that the sampler chose](experts.md#router-replay) for it.
    This needs vLLM."""
    balance_coefficient: NonNegativeFloat = 0.0
    """The weight of the [load-balancing loss](experts.md#load-balancing) of a mixture of experts."""
    dynamic_sampling: bool = False
    """Whether to use DAPO's dynamic sampling, which drops groups whose responses all have the same accuracy and samples
    new prompts to fill the batch."""
    max_filtered_batches: PositiveInt = 10
    """A limit on how many groups dynamic sampling or `filter` may drop. The run fails if one step drops
    `max_filtered_batches * trainer.prompts_per_step` groups."""
    kl: KlConfig = KlConfig()
    importance: ImportanceConfig = ImportanceConfig()


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up: `constant`, `linear` or `cosine`. The decay keeps the length that
    it had when the run first started, even if you resume with a different number of steps."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to `lr`."""
    final_lr_fraction: Fraction = 0.0
    """The learning rate at the end of a `linear` or `cosine` schedule, as a fraction of `lr`."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's two betas."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay, which applies to all parameters."""
    max_grad_norm: PositiveFloat = 1.0
    """The norm at which the gradient is clipped."""


class ValidationSet(Section):
    data: DataFiles
    """The files or addresses of the validation set. They are read with the same options as `data.train`."""
    samples_per_prompt: Annotated[PositiveInt, Field(le=100_000)] = 1
    """The number of responses to each prompt: the k of mean@k and pass@k."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature, where 0 means greedy decoding. Defaults to 0 for one sample per prompt, and to
    `rollout.temperature` for more."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The probability mass for top-p (nucleus) sampling."""
    top_k: PositiveInt | None = None
    """The number of tokens for top-k sampling. By default there is no limit."""
    max_response_tokens: PositiveInt | None = None
    """The maximum response length. Defaults to `rollout.max_response_tokens`."""


class ValidationConfig(Section):
    every_steps: PositiveInt | None = None
    """The number of steps between validations. Validation also runs before the first step and after the last."""
    sets: Named[ValidationSet] = Field(default_factory=dict)
    """The validation sets, by name. A set's name appears in the names of its metrics."""
    loss_sets: Named[DataFiles] = Field(default_factory=dict)
    """For supervised training, sets of held-out chats, by name. Each set's loss is logged as `val-core/NAME/loss`."""
    job_devices: PositiveInt | None = None
    """The number of devices, on one node, for a separate Slurm job that runs validation. If set, training doesn't wait
    for validation: it saves a checkpoint at each step that is due, and the separate job evaluates that checkpoint."""

    def is_due(self, step: int, last_step: int | None) -> bool:
        """Returns whether a step is validated: step 0, the last one, and every `every_steps` in between."""
        is_interval = self.every_steps is not None and step % self.every_steps == 0
        return step == 0 or is_interval or (last_step is not None and step >= last_step)

    @property
    def has_inline_sets(self) -> bool:
        """Whether the training job itself samples responses to validation prompts."""
        return bool(self.sets) and self.job_devices is None


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    """The number of steps between checkpoints. A checkpoint is saved at each step that is a multiple of this number."""
    every_minutes: PositiveFloat | None = 30.0
    """The time between checkpoints. At the end of each step, a checkpoint is saved if at least this many minutes have
    passed since the last save."""
    keep: PositiveInt = 2
    """The number of most recent checkpoints to keep. The last healthy checkpoint is also kept, even if it is older."""
    keep_best: str | None = None
    """The name of a validation metric. The checkpoint with the best value of this metric is also kept. The best value
    is the lowest for a loss, and the highest for any other metric."""
    keep_every_steps: PositiveInt | None = None
    """If set, checkpoints at multiples of this number of steps are also kept."""
    kept_contents: Literal["weights", "all"] = "weights"
    """What remains of a checkpoint that is kept only by `keep_best` or `keep_every_steps`. `weights` drops the
    optimizer state. `all` keeps it, so that training can continue from that checkpoint."""


class HealthConfig(Section):
    stop: bool = True
    """Whether the run saves a checkpoint and fails when it can no longer learn. That is the case if the gradient is not
    finite in several updates in a row, or if every response times out in several steps in a row. If false, the run only
    logs a warning in these two cases."""
    slow_seconds: PositiveFloat = 15.0
    """An episode or a reward call is reported as slow once it has run for this many seconds, and also for over ten
    times as long as any recently finished episode."""


class LoggingConfig(Section):
    trackers: Many[Literal["wandb", "tensorboard"]] = Field(default_factory=list)
    """The experiment trackers to log to: `wandb`, `tensorboard`, or both. `metrics.jsonl` is always written."""
    project: str = "baton"
    """The name of the wandb project."""
    rollouts_per_step: Literal["all"] | int = 8
    """The number of responses to save for inspection from each step and each validation set, or `all`."""
    filtered_groups: bool = False
    """Whether the rollout files also get the groups that dynamic sampling or `algorithm.filter` dropped."""
    rollout_tokens: bool = False
    """Whether the rollout files also get each response's token ids and log-probs, for an exact `replay`."""

    @field_validator("rollouts_per_step", mode="plain")
    @classmethod
    def _all_or_count(cls, value: Any) -> Any:
        if value == "all":
            return "all"
        if not str(value).isdecimal():
            raise ValueError("expected `all`, or a number of responses")
        return int(value)


class Config(Section):
    seed: NonNegativeInt = 1
    """The random seed for the order of the data, for sampling and for LoRA's initial weights."""
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig = RewardConfig()
    episode: EpisodeConfig = EpisodeConfig()
    rollout: RolloutConfig = RolloutConfig()
    trainer: TrainerConfig = TrainerConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    critic: CriticConfig = CriticConfig()
    distillation: DistillationConfig = DistillationConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    health: HealthConfig = HealthConfig()
    logging: LoggingConfig = LoggingConfig()

    @property
    def has_critic(self) -> bool:
        return advantage_spec(self.algorithm.advantage).needs_critic

    @property
    def has_reference(self) -> bool:
        """Whether the run computes the log-probs of the reference model."""
        algorithm = self.algorithm
        is_asked_for = loss_spec(algorithm.loss).needs_reference or advantage_spec(algorithm.advantage).needs_reference
        return algorithm.kl.coefficient > 0 or is_asked_for

    @property
    def evaluates_with_learner(self) -> bool:
        """Whether an evaluation needs the learner's ranks as well as the samplers."""
        return bool(self.validation.loss_sets or self.reward.model.path)

    @property
    def filters_groups(self) -> bool:
        return self.algorithm.dynamic_sampling or self.algorithm.filter is not None

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.loss == SUPERVISED

    @property
    def learns_from_reward(self) -> bool:
        return not self.is_supervised and (not self.distillation.teachers or self.distillation.task_weight > 0)

    @property
    def aux_models(self) -> dict[str, AuxModelConfig]:
        """The auxiliary models that have a `path`, keyed by their section's name, such as `reward.model`."""
        named = {"critic": self.critic, "reward.model": self.reward.model, JUDGE: self.reward.judge}
        named |= self.distillation.teachers
        return {key: aux_model for key, aux_model in named.items() if aux_model.path}

    @property
    def model_paths(self) -> dict[str, str]:
        """The paths of the policy and the auxiliary models, keyed by their section's name, such as `model`."""
        return {"model": self.model.path} | {key: str(aux_model.path) for key, aux_model in self.aux_models.items()}

    def for_aux_model(self, aux_model: AuxModelConfig, **trainer: Any) -> "Config":
        """Returns a config in which an auxiliary model takes the policy's place, for loading and checking that model.

        In this config the model has no LoRA adapter, is sharded by FSDP alone and uses the torch sampler. A critic or a
        teacher sees images through a frozen vision tower. A reward model or a judge reads only text. The keyword
        arguments override keys of `trainer`.
        """
        vision = self.model.vision and not isinstance(aux_model, RewardModelConfig | JudgeConfig)
        model = {"path": aux_model.path or self.model.path, "lora": LoraConfig(), "vision": vision}
        plain = {"recomputed_layers": None, "expert_parallel": 1, "tensor_parallel": 1}
        changes = {
            "model": self.model.model_copy(update=model | {"train_vision": False, "qat": None, "train_routers": True}),
            "rollout": self.rollout.model_copy(update={"engine": NATIVE.name, "tensor_parallel": 1} | PLAIN_SAMPLING),
            "trainer": self.trainer.model_copy(update=plain | trainer),
            "algorithm": self.algorithm.model_copy(update={"router_replay": False, "balance_coefficient": 0.0}),
        }
        return self.model_copy(update=changes)

    @property
    def judge_engine(self) -> str:
        """The value of `reward.judge.engine`, with `auto` replaced by SGLang if the policy uses SGLang.

        `auto` could otherwise pick vLLM, which can't be installed in the same environment as SGLang.
        """
        name = self.reward.judge.engine
        return (
            self.rollout.engine
            if name == "auto" and not choose_engine(self.rollout.engine).installs_beside_default
            else name
        )

    @property
    def sampler_features(self) -> list[tuple[str, Any]]:
        """The dotted key and the value of each setting that asks for an optional feature of the engine."""
        settings = dict(self.rollout)
        asked = [(f"rollout.{key}", settings[key]) for key, plain in PLAIN_SAMPLING.items() if settings[key] != plain]
        flags = {"algorithm.router_replay": self.algorithm.router_replay, "model.vision": self.model.vision}
        return asked + [(key, True) for key, is_set in flags.items() if is_set]

    @property
    def resolved_algorithm(self) -> AlgorithmConfig:
        """The `algorithm` section, with `importance.level: auto` replaced by `off` or `token`."""
        importance = self.algorithm.importance
        if importance.level == "auto":
            engine = choose_engine(self.rollout.engine)
            cache_dtype = self.rollout.engine_option(engine, engine.kv_cache_dtype_option)
            is_exact = cache_dtype in (None, "auto", "bfloat16", "float16")
            is_quantized = {self.rollout.kv_cache_precision, self.rollout.weight_precision} != {"auto"} or not is_exact
            is_on_policy = self.trainer.mode == "sync" and (self.is_supervised or not is_quantized)
            importance = importance.model_copy(update={"level": "off" if is_on_policy else "token"})
        return self.algorithm.model_copy(update={"importance": importance})

    @property
    def max_sequence_tokens(self) -> int:
        """The length of the longest sequence that a sampler must hold, in training or in validation."""
        limits = [held_out.max_response_tokens or 0 for held_out in self.validation.sets.values()]
        return self.data.max_prompt_tokens + max([self.rollout.max_response_tokens, *limits])
