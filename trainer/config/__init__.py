"""What to train: the config's schema, and how files and overrides become one."""

from trainer.config.loading import load_config
from trainer.config.schema import Config

__all__ = ["Config", "load_config"]
