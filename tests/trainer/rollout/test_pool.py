"""The pool over a scripted sampler, so that any order of finishing and any moment of stopping can be tried."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.checkpoint.state import encode_progress, read_progress
from trainer.errors import RewardError, Starved, Stopped
from trainer.progress import Progress
from trainer.rollout import pool as pool_module
from trainer.rollout.pool import Assignment, Recipe, RolloutPool
from trainer.rollout.replicas import Replicas
from trainer.rollout.sampler import Completion, Sampling
from trainer.seeds import derive_seed
from trainer.stop import Heartbeat, StopRequest
from trainer.types import Prompt, Score, Trajectory
from trainer.workers import ThreadWorker, create


class ScriptedSampler:
    """A token depends on seed, position and version. Only the pace is random."""

    def __init__(self, pace, on_token):
        self.pace, self.on_token, self.version, self.interrupts = pace, on_token, 0, 0

    async def generate(self, request):
        tokens, interrupts = [], self.interrupts
        while len(tokens) < request.max_new_tokens and tokens[-1:] != [0]:
            for _ in range(self.pace.randrange(12)):
                await asyncio.sleep(0)
            if self.interrupts != interrupts:
                return Completion(tokens, [-1.0] * len(tokens), self.version, None)
            tokens.append(derive_seed(request.seed, len(request.token_ids) + len(tokens), self.version) % 6)
            self.on_token()
        return Completion(tokens, [-1.0] * len(tokens), self.version, "length" if tokens[-1] else "stop")

    async def interrupt(self):
        self.interrupts += 1


def recipe(accuracy, max_filtered_batches=None, with_greedy=False):
    async def environment(prompt, generate):
        trajectory = await generate(Trajectory.start(prompt.token_ids))
        await asyncio.sleep(0)
        # The shaped reward always varies, and must not be what the filter reads.
        return replace(trajectory, score=Score(trajectory.response_length, {"acc": accuracy(prompt, trajectory)}))

    environment.can_resume = lambda prompt: True

    def assignment_at(ticket):
        prompt = Prompt(ticket % 10, np.array([9], np.int32), "", "", {})
        return Assignment(prompt, Sampling(7, 1.0), 3, ticket, with_greedy)

    return Recipe(assignment_at, environment, max_filtered_batches)


def parity(prompt, trajectory):
    return float(trajectory.response_ids[0] % 2) if prompt.row % 2 else 1.0


def sample_batches(recipe, folder=None, pace_seed=0, stops=(), steps=3):
    """Stops after each of these counts of tokens, and goes on from the saved state. Also counts the tokens."""

    async def run():
        progress, batches, pending, made = Progress("id", "", 1), [], sorted(stops), [0]
        while len(batches) < steps:
            stop = StopRequest()

            def on_token(stop=stop):
                made[0] += 1
                if pending and made[0] >= pending[0]:
                    pending.pop(0)
                    stop.set("a test's request")

            sampler = ScriptedSampler(random.Random(pace_seed), on_token)
            remote = await create(ThreadWorker("sampler"), "sampler", lambda sampler=sampler: sampler)
            replicas = Replicas([remote], {}, False, Heartbeat(None))
            pool = RolloutPool(recipe, progress.pool, replicas, stop)
            try:
                while len(batches) < steps:
                    sampler.version = replicas.version = len(batches)
                    batches.append(await pool.take(4))
            except Stopped:
                for name, contents in encode_progress(progress).items():
                    (folder / name).write_bytes(contents)
                progress = read_progress(folder)
        return batches, made[0]

    return asyncio.run(run())


def summary(batches):
    return [
        ([(group.ticket, [own.token_ids.tolist() for own in group.episodes]) for group in groups], metrics)
        for groups, metrics in batches
    ]


@pytest.fixture(autouse=True, scope="module")
def quick_polls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_module, "POLL_SECONDS", 0.0005)
        yield


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.booleans(), st.integers(0, 1000), st.lists(st.integers(1, 250), max_size=5))
def test_batches_are_the_same_in_any_order_of_finishing_and_across_any_stops(tmp_path_factory, filters, pace, stops):
    own = recipe(parity, 10 if filters else None, with_greedy=True)
    unbroken, tokens = sample_batches(own)
    batches, tokens_with_stops = sample_batches(own, tmp_path_factory.mktemp("state"), pace, stops)
    assert summary(batches) == summary(unbroken)
    if not filters:
        assert tokens_with_stops == tokens


def test_without_a_filter_every_ticket_is_used_once_and_in_order():
    batches, _ = sample_batches(recipe(parity))
    assert [group.ticket for groups, _ in batches for group in groups] == list(range(12))


def test_dynamic_sampling_takes_the_first_tickets_whose_accuracy_varies_under_the_current_weights():
    batches, _ = sample_batches(recipe(parity, 10))
    ticket = 0
    for version, (groups, metrics) in enumerate(batches):
        wanted, first = [], ticket
        while len(wanted) < 4:
            parities = {derive_seed(derive_seed(ticket, sample), 1, version) % 6 % 2 for sample in range(3)}
            wanted += [ticket] * (ticket % 2 == 1 and len(parities) == 2)
            ticket += 1
        assert [group.ticket for group in groups] == wanted
        assert metrics["train/num_gen_batches"] == (ticket - first) / 4
        assert {int(v) for group in groups for own in group.trajectories for v in own.versions[1:]} == {version}


@pytest.mark.parametrize(("accuracy", "verdict"), [(1.0, "8 were all right"), (0.0, "8 were all wrong")])
def test_when_nothing_passes_it_ends_and_says_which_way(accuracy, verdict):
    with pytest.raises(Starved, match=f"0 of 4 groups .*{verdict}"):
        sample_batches(recipe(lambda prompt, trajectory: accuracy, 2))


def test_a_failed_episode_is_raised():
    def broken(prompt, trajectory):
        raise RewardError("no verdict")

    with pytest.raises(RewardError, match="no verdict"):
        sample_batches(recipe(broken))
