"""Scores responses with reward functions, in processes that can be killed."""

from trainer.rollout.rewards.check import check_rewards
from trainer.rollout.rewards.files import grade_file
from trainer.rollout.rewards.grader import Grader

__all__ = ["Grader", "check_rewards", "grade_file"]
