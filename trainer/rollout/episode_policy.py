"""Generates the model's turns of one episode, and records each completion in the `RolloutPool`'s state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trainer.image_refs import Images
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.sampler import Completion, Request
from trainer.rollout.sampler_group import SamplerGroup
from trainer.seeds import derive_seed
from trainer.system.episode_clock import current_clock
from trainer.types import Ints, Sampling, Trajectory


@dataclass
class EpisodePolicy:
    """The `generate` function that the pool gives an episode. It implements `Policy` of `trainer/envs/base.py`."""

    sampling: Sampling
    saved: Trajectory | None
    """The trajectory that this episode had recorded when generation was halted, such as for a preemption."""
    seed: int
    affinity: Affinity
    samplers: SamplerGroup
    require_live: Callable[[], None]
    """Raises `CancelledError` once the episode has been cancelled, so that it records nothing more."""
    store: Callable[[Trajectory], object]

    async def __call__(self, trajectory: Trajectory) -> Trajectory:
        # In a resumed episode, the first call continues `self.saved` instead of `trajectory`. The exception is an
        # agent's saved trajectory, which has `calls`: the agent's environment resumes that one.
        saved, self.saved = self.saved if self.saved and not self.saved.calls else None, None
        trajectory = (saved or trajectory).truncate(self.sampling.max_response_tokens)
        self.record(trajectory)
        # A completion comes back unfinished if it was interrupted, such as by a weight update.
        while trajectory.finish is None:
            room = self.sampling.max_response_tokens - trajectory.response_length
            if limit := self.sampling.max_turn_tokens:
                # The current turn is the run of true values at the end of `loss_mask`. The `argmin` gives its length.
                room = min(room, limit - int(trajectory.loss_mask[::-1].argmin()))
            if room > 0:
                recorded = 0 if trajectory.experts is None else len(trajectory.experts)
                sampled = await self.sample(trajectory.token_ids, room, None, trajectory.images, recorded)
                trajectory = trajectory.append_sampled(
                    sampled.token_ids, sampled.log_probs, sampled.version, sampled.finish, sampled.experts
                )
            else:
                trajectory = replace(trajectory, finish="length")
            self.record(trajectory)
        return trajectory

    async def sample(
        self,
        token_ids: Ints,
        max_new_tokens: int,
        seed_key: str | None = None,
        images: Images = (),
        recorded_experts: int = 0,
    ) -> Completion:
        self.require_live()
        seed = self.seed if seed_key is None else derive_seed(self.seed, seed_key)
        with current_clock().paused():
            request = Request(
                token_ids, max_new_tokens, self.sampling, seed, images, self.affinity.group_id, recorded_experts
            )
            return await self.samplers.generate(request, self.affinity)

    def record(self, trajectory: Trajectory) -> None:
        self.require_live()
        self.store(trajectory)
