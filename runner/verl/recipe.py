"""What a recipe sets, whatever kind of file it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.verl.secrets import without_secrets


@dataclass
class Recipe:
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key, as the recipe spells it."""
    folder: Path = field(default_factory=Path.cwd)
    """What its relative paths start from."""
    program: str = ""
    """The module or file that a script starts."""
    unread: list[str] = field(default_factory=list)
    """Parts that may hold settings, and could not be read."""
    notes: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any) -> None:
        """As in Hydra, the later value wins and mappings merge."""
        if isinstance(value, dict) and value:
            for name, item in value.items():
                self.set(f"{key}.{name}" if key else str(name), item)
        elif key:
            self.settings[key] = without_secrets(key, value)
