"""What loading made of a data set, for people and as JSON."""

from dataclasses import dataclass, field

MAX_SOURCES_SHOWN = 8
MAX_EXAMPLE_CHARACTERS = 1200


@dataclass(frozen=True)
class DataReport:
    """`rows` is the sum of `folded`, `too_long` and `used`."""

    rows: int
    """As written."""
    distinct: int
    """Different prompts, whatever their answers."""
    repeats: int
    """Rows that say nothing that an earlier row did not, whether or not they were folded."""
    folded: int
    conflicting: int
    """Prompts that occur with different answers. All their answers are used."""
    too_long: int
    used: int
    min_prompt_tokens: int
    median_prompt_tokens: int
    max_prompt_tokens: int
    """The three lengths are of the rows used, after the chat template."""
    sources: dict[str, int]
    """Rows used, by `data_source`."""
    columns: list[str]
    """Where prompts and answers were taken from: an entry for each layout among the files."""
    example: str
    """The first prompt used, as the model sees it."""
    tools: dict[str, int] = field(default_factory=dict)
    """Rows used, by the tools that they are offered."""
    long_replies: int = 0
    """Those of `too_long` whose responses, which supervised training reads, are what is too long."""

    def lines(self) -> list[str]:
        lines = [f"{_count(self.rows, 'row')}, {_count(self.distinct, 'distinct prompt')}, {self.used:,} used"]
        if self.folded:
            lines.append(f"{_count(self.folded, 'repeated row')} folded (data.fold_repeats=false keeps them)")
        elif self.repeats:
            lines.append(f"{_count(self.repeats, 'repeated row')} kept, since data.fold_repeats is false")
        if variants := self.rows - self.repeats - self.distinct:
            lines.append(
                f"{_count(variants, 'row')} not folded, with an earlier row's prompt but another answer, "
                "data_source or extra_info"
            )
        if self.conflicting:
            lines.append(f"{_count(self.conflicting, 'prompt')} with conflicting answers, all of them kept")
        if long_prompts := self.too_long - self.long_replies:
            lines.append(f"{_count(long_prompts, 'row')} dropped as longer than data.max_prompt_tokens")
        if self.long_replies:
            lines.append(f"{_count(self.long_replies, 'row')} dropped as longer than rollout.max_response_tokens")
        if self.tools:
            lines.append("tools: " + ", ".join(f"{name} ({_count(rows, 'row')})" for name, rows in self.tools.items()))
        return [
            *lines,
            f"prompt tokens: min {self.min_prompt_tokens:,}, median {self.median_prompt_tokens:,}, "
            f"max {self.max_prompt_tokens:,}",
            f"sources: {self._sources()}",
            f"columns: {'; '.join(self.columns)}",
            "first prompt, as the model sees it:",
            *(f"  | {line}" for line in _shortened(self.example).splitlines()),
        ]

    def _sources(self) -> str:
        shown = [f"{name} ({count:,})" for name, count in self.sources.items()][:MAX_SOURCES_SHOWN]
        hidden = len(self.sources) - len(shown)
        return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _shortened(text: str) -> str:
    """The ends stay, since that is where the template's own text is."""
    half = MAX_EXAMPLE_CHARACTERS // 2
    return text if len(text) <= MAX_EXAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
