"""What users' own advantage estimators and losses import. Every other module of `trainer` is private."""

from trainer.algorithms.flat import Rewards, TokenLoss, Tokens
from trainer.config.schema import AlgorithmConfig

__all__ = ["AlgorithmConfig", "Rewards", "TokenLoss", "Tokens"]
