"""The keys that say what an episode is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainer.config.fields import Section

if TYPE_CHECKING:
    from trainer.config.schema import Config


class EpisodeConfig(Section):
    pass


def episode_faults(config: "Config") -> Iterator[tuple[str, str]]:
    yield from ()
