"""Finds the settings that a shell script would hand to verl."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.verl.gaps import as_bash_sees, causes, drop_gaps
from runner.verl.hydra_file import VERLS_OWN, read_config
from runner.verl.overrides import OVERRIDE, apply_override
from runner.verl.recipe import Recipe
from runner.verl.shell.builtins import is_launch, program_of, start
from runner.verl.shell.variables import Values
from runner.verl.shell.walk import Call, Leave, Walk
from trainer.errors import BadInput

_PLAIN_ENTRY_POINTS = ("main_ppo", "main_ppo_sync", "main_dapo", "fully_async_main")
_SLURM_VARIABLES = {"SLURM_NNODES": "nodes", "SLURM_JOB_NUM_NODES": "nodes", "SLURM_GPUS_PER_NODE": "gpus-per-node"}
_SBATCH_LETTERS = {"N": "nodes", "t": "time", "p": "partition", "A": "account", "J": "job-name"}


def read_script(text: str, file: Path, environment: Mapping[str, str]) -> Recipe:
    options = dict(_sbatch_options(text))
    walk = follow(text, file, environment, options)
    strays = [call for call in walk.calls if _is_setting(call.words[0])]
    calls = [call for call in walk.calls if not _is_setting(call.words[0])]
    cut_off = list(map(_describe_stray, strays))
    launches = list(filter(is_launch, calls))
    # Scripts that prepare data or fine-tune first use `data.` and `trainer.` too.
    launches = [call for call in launches if "actor_rollout_ref." in " ".join(call.words)] or launches
    if not launches:
        raise BadInput(
            f"{file}: found no command that starts verl with settings such as data.train_files=…; give the script "
            "that holds it, a list of KEY=VALUE overrides, a Hydra YAML, or a config that wandb exported",
            *cut_off[:1],
            *walk.notes,
        )
    recipe = _read_launch(launches[0], file)
    for launch in launches[1:]:
        other = _read_launch(launch, file).settings
        if keys := [key for key in recipe.settings | other if recipe.settings.get(key) != other.get(key)]:
            recipe.unread.append(
                f"{launch.place}: only the first launch is converted; this one changes {', '.join(keys)}"
            )
    recipe.settings |= {f"#SBATCH.{name}": value if name == "time" else True for name, value in options.items()}
    recipe.settings |= {f"export.{name}": True for name in walk.exported}
    recipe.unread += cut_off
    recipe.notes += walk.notes
    if inherited := sorted(walk.variables.inherited - {"HOME", "PATH"}):
        recipe.notes.append(f"taken from your environment: {', '.join(inherited)}")
    if programs := dict.fromkeys(filter(None, (program_of(call) for call in calls if not is_launch(call)))):
        recipe.notes.append(f"other programs that the recipe runs: {', '.join(programs)}")
    return recipe


def follow(text: str, file: Path, environment: Mapping[str, str], sbatch: Mapping[str, str]) -> Walk:
    """As if the script were started here, without arguments."""
    own = [str(file.absolute())]
    values: Values = {"@": [], "0": own, "BASH_SOURCE": own, "PWD": [str(Path.cwd())]}
    values |= {name: [sbatch[option]] for name, option in _SLURM_VARIABLES.items() if option in sbatch}
    walk = Walk(environment, values, start)
    with contextlib.suppress(Leave):
        walk.run_text(text, str(file))
    return walk


def _read_launch(launch: Call, file: Path) -> Recipe:
    recipe = Recipe(folder=launch.folder)
    words = _after_program(launch.words, recipe)
    flags, rest = {}, []
    for word in words:
        if flag := re.fullmatch(r"(--config-(?:path|name|dir)|-c[pnd])(?:=(.*))?", word):
            flags[flag[1].removeprefix("--config-").removeprefix("-c")[0]] = flag[2] or next(words, "")
        else:
            rest.append(word)
    if "n" in flags:
        _read_base(flags["n"], flags.get("p") or flags.get("d") or "", file, recipe)
    for word in rest:
        key, equals, value = word.partition("=")
        if not as_bash_sees(word):
            recipe.notes += [f"{launch.place}: {cause}, so it adds no setting" for cause in causes(word)]
        elif not apply_override(recipe, as_bash_sees(key) + equals + value):
            cause = "; ".join(causes(key)) or "it is no KEY=VALUE"
            recipe.unread.append(f"{launch.place}: an argument after {_last_key(recipe)} was not read: {cause}")
    return recipe


def _after_program(words: list[str], recipe: Recipe) -> Iterator[str]:
    """Leaves out the launcher, such as `ray job submit … -- python -m MODULE`."""
    first = next((at for at, word in enumerate(words) if _is_setting(word)), len(words))
    for at in reversed(range(1, first)):
        if words[at - 1] == "-m" or words[at].endswith(".py"):
            recipe.program = words[at]
            if re.split(r"[./]", words[at].removesuffix(".py"))[-1] not in _PLAIN_ENTRY_POINTS:
                recipe.unread.append(
                    f"{words[at]} is not verl's usual trainer; its own code and defaults are not carried"
                )
            return iter(words[at + 1 :])
    return iter(words[min([first, *(at for at, word in enumerate(words) if word.startswith("--config-"))]) :])


def _read_base(name: str, folder: str, script: Path, recipe: Recipe) -> None:
    """Hydra starts a relative folder from the entry point's, which is unknown here, so the likely ones are tried."""
    own = f"{name.removesuffix('.yaml')}.yaml"
    places = [recipe.folder / folder, script.parent / folder, script.parent / "config", script.parent]
    if found := next(filter(os.path.isfile, (place / own for place in places)), None):
        read_config(found, recipe)
    elif not VERLS_OWN.fullmatch(own):
        recipe.unread.append(
            f"--config-name: {drop_gaps(own)} was not found; copy it beside the recipe and import again"
        )


def _is_setting(word: str) -> bool:
    return bool(OVERRIDE.fullmatch(word)) and "." in word.partition("=")[0]


def _describe_stray(call: Call) -> str:
    keys = ", ".join(word.partition("=")[0] for word in call.words if _is_setting(word))
    return f"{call.place}: a comment or a missing backslash cuts these off from the launch, under bash too: {keys}"


def _last_key(recipe: Recipe) -> str:
    return next(reversed(recipe.settings), "the program")


def _sbatch_options(text: str) -> Iterator[tuple[str, str]]:
    for name, value in re.findall(r"^#SBATCH[ \t]+--?([\w-]+)[= \t]*(\S*)", text, re.MULTILINE):
        yield _SBATCH_LETTERS.get(name, name), value
