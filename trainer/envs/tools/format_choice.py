"""Finds the format in which a model writes tool calls.

It renders a made-up call (the probe) with the model's chat template, and looks for a format that can parse the text.
"""

import importlib.metadata
import logging

from trainer.config.episodes import HERMES
from trainer.data.multi_turn import MultiTurnTemplate
from trainer.envs.tools.formats import FORMATS, version_errors
from trainer.envs.tools.parser import HERMES_FORM, Call, load_parser
from trainer.errors import BadInput

_PROBE = Call("look_up", {"word": "rose"})

log = logging.getLogger(__name__)


def call_form(setting: str) -> str | None:
    """Returns a sample of the format's call syntax, or None for a user's parser.

    The sample is shown to the model if the chat template itself doesn't show how to write a call.
    """
    return FORMATS[setting].form if setting in FORMATS else HERMES_FORM if setting == HERMES else None


def choose_format(setting: str, multi_turn: MultiTurnTemplate) -> str:
    """Resolves `episode.call_format` for this chat template, to a format's name or a user's FILE.py:FUNCTION.

    If the setting is `hermes` but the template writes calls in a different built-in format, that format is chosen.
    Raises BadInput if the format can't parse the template's calls, since no tool would then ever be called.
    """
    if setting != HERMES and setting not in FORMATS:
        return setting
    written = multi_turn.render_call(_PROBE.name, _PROBE.arguments)
    if written is None:
        _check_without_calls(setting, multi_turn)
        return setting
    if setting == HERMES and _reads(HERMES, written):
        return HERMES
    names = [name for name in FORMATS if setting in (HERMES, name) and FORMATS[name].split(written)]
    if names:
        _require_parser()
    chosen = next((name for name in names if _reads(name, written)), None)
    if chosen is None:
        problem = f"not the {setting} format" + (" or another built-in one" if setting == HERMES else "")
        fix = "give a parser as FILE.py:FUNCTION" if setting == HERMES else "remove the key"
        raise BadInput(
            f"episode.call_format: the model's chat template writes a call as {written[-200:]!r}, which is "
            f"{problem}; {fix}"
        )
    if not multi_turn.writes_results_of_calls:
        raise BadInput(
            "model.path: the chat template doesn't write an end token and the tool's result after a tool call; "
            "add the token that ends a call to eos_token_id in generation_config.json"
        )
    return chosen


def _reads(name: str, written: str) -> bool:
    """Returns whether the named format parses `written` back into the probe call."""
    # The template may open a `<think>` block and never close it, and the parser would then skip the call.
    return _PROBE in load_parser(name)(written.replace("<think>", ""))


def _check_without_calls(setting: str, multi_turn: MultiTurnTemplate) -> None:
    """Checks `episode.call_format` for a chat template that can't render tool calls, and so reveals no format."""
    if setting in FORMATS:
        _require_parser()
        if (role := FORMATS[setting].result_role) != "tool" and not multi_turn.writes_role(role):
            raise BadInput(f"episode.call_format: {setting} needs the role {role}, which the chat template lacks")
    elif multi_turn.writes_role(FORMATS["glm4"].result_role) and not multi_turn.writes_role("tool"):
        log.warning(
            "episode.call_format: the chat template looks like GLM-4's, but calls are read in the Hermes format. "
            "Unless your prompts teach that format, set this key to glm4."
        )


def _require_parser() -> None:
    if errors := list(version_errors(importlib.metadata.version("transformers"), "this Python")):
        raise BadInput(*errors)
