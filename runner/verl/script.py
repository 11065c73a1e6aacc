"""Finds the settings that a shell script would pass to verl."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.verl.hydra_file import VERL_BUILTIN_CONFIG, read_config
from runner.verl.overrides import OVERRIDE, apply_override
from runner.verl.recipe import Recipe
from runner.verl.shell.builtins import is_launch, program_name, run_simple_command
from runner.verl.shell.interpreter import Call, ControlFlowExit, Interpreter
from runner.verl.shell.variables import Values
from runner.verl.unknowns import causes, drop_unknowns, drop_unset
from trainer.errors import BadInput

_STANDARD_ENTRY_POINTS = ("main_ppo", "main_ppo_sync", "main_dapo", "fully_async_main")
_SLURM_VARIABLES = {"SLURM_NNODES": "nodes", "SLURM_JOB_NUM_NODES": "nodes", "SLURM_GPUS_PER_NODE": "gpus-per-node"}
_SBATCH_LETTERS = {"N": "nodes", "t": "time", "p": "partition", "A": "account", "J": "job-name"}


def read_script(text: str, file: Path, environment: Mapping[str, str]) -> Recipe:
    """Returns the settings of the first command in the script that launches verl.

    The recipe also holds the script's `#SBATCH` options and the names of its exported variables.
    """
    options = dict(_sbatch_options(text))
    interpreter = interpret(text, file, environment, options)
    stray_calls = [call for call in interpreter.calls if _is_setting(call.argv[0])]
    calls = [call for call in interpreter.calls if not _is_setting(call.argv[0])]
    cut_off = list(map(_describe_stray_call, stray_calls))
    launches = list(filter(is_launch, calls))
    # An earlier command for data preparation or SFT may look like a launch, since it also takes `data.` and `trainer.`
    # keys. So commands with `actor_rollout_ref.` keys are preferred.
    launches = [call for call in launches if "actor_rollout_ref." in " ".join(call.argv)] or launches
    if not launches:
        raise BadInput(
            f"{file}: found no command that starts verl with settings such as data.train_files=…; import the script "
            "with that command, a list of KEY=VALUE overrides, a Hydra YAML, or a config that wandb exported",
            *cut_off[:1],
            *interpreter.notes,
        )
    recipe = _read_launch(launches[0], file)
    for launch in launches[1:]:
        other = _read_launch(launch, file).settings
        if keys := [key for key in recipe.settings | other if recipe.settings.get(key) != other.get(key)]:
            recipe.unread.append(
                f"{launch.location}: only the first launch is converted; this one changes {', '.join(keys)}"
            )
    recipe.settings |= {f"#SBATCH.{name}": value if name == "time" else True for name, value in options.items()}
    recipe.settings |= {f"export.{name}": True for name in interpreter.exported}
    recipe.unread += cut_off
    recipe.notes += interpreter.notes
    if inherited := sorted(interpreter.variables.inherited - {"HOME", "PATH"}):
        recipe.notes.append(f"taken from your environment: {', '.join(inherited)}")
    if programs := dict.fromkeys(filter(None, (program_name(call) for call in calls if not is_launch(call)))):
        recipe.notes.append(f"other programs that the recipe runs: {', '.join(programs)}")
    return recipe


def interpret(text: str, file: Path, environment: Mapping[str, str], sbatch: Mapping[str, str]) -> Interpreter:
    """Interprets a script as if it were started in the current folder without arguments, and returns the final state.

    `sbatch` holds the script's `#SBATCH` options, which give variables such as `SLURM_NNODES` their values.
    """
    script_path = [str(file.absolute())]
    values: Values = {"@": [], "0": script_path, "BASH_SOURCE": script_path, "PWD": [str(Path.cwd())]}
    values |= {name: [sbatch[option]] for name, option in _SLURM_VARIABLES.items() if option in sbatch}
    interpreter = Interpreter(environment, values, run_simple_command)
    with contextlib.suppress(ControlFlowExit):
        interpreter.run_text(text, str(file))
    return interpreter


def _read_launch(launch: Call, file: Path) -> Recipe:
    """Builds a recipe from one command that launches verl, using the command's `--config-name` and its overrides."""
    recipe = Recipe(folder=launch.folder)
    argv = _trainer_arguments(launch.argv, recipe)
    # Hydra's flags are stored under their first letter: p(ath), n(ame) or d(ir).
    flags, rest = {}, []
    for argument in argv:
        if flag := re.fullmatch(r"(--config-(?:path|name|dir)|-c[pnd])(?:=(.*))?", argument):
            flags[flag[1].removeprefix("--config-").removeprefix("-c")[0]] = flag[2] or next(argv, "")
        else:
            rest.append(argument)
    if "n" in flags:
        _read_base_config(flags["n"], flags.get("p") or flags.get("d") or "", file, recipe)
    for argument in rest:
        key, equals, value = argument.partition("=")
        if not drop_unset(argument):
            recipe.notes += [f"{launch.location}: {cause}, so it adds no setting" for cause in causes(argument)]
        elif not apply_override(recipe, drop_unset(key) + equals + value):
            cause = "; ".join(causes(key)) or "it is not KEY=VALUE"
            recipe.unread.append(f"{launch.location}: an argument after {_last_key(recipe)} was not read: {cause}")
    return recipe


def _trainer_arguments(argv: list[str], recipe: Recipe) -> Iterator[str]:
    """Returns the arguments after the trainer's entry point, and stores the entry point in the recipe.

    This skips any launcher, such as `ray job submit … -- python -m MODULE`.
    """
    first = next((index for index, argument in enumerate(argv) if _is_setting(argument)), len(argv))
    for index in reversed(range(1, first)):
        if argv[index - 1] == "-m" or argv[index].endswith(".py"):
            recipe.program = argv[index]
            if re.split(r"[./]", argv[index].removesuffix(".py"))[-1] not in _STANDARD_ENTRY_POINTS:
                recipe.unread.append(
                    f"{argv[index]} is not verl's usual trainer; its code and its defaults are not converted"
                )
            return iter(argv[index + 1 :])
    config_flags = [index for index, argument in enumerate(argv) if argument.startswith("--config-")]
    return iter(argv[min([first, *config_flags]) :])


def _read_base_config(name: str, folder: str, script: Path, recipe: Recipe) -> None:
    """Adds the config that `--config-name` selects to the recipe.

    Hydra resolves a relative `--config-path` against the entry point's folder. That folder is unknown here, so the
    config is looked for under the launch's working directory and near the script.
    """
    file_name = f"{name.removesuffix('.yaml')}.yaml"
    folders = [recipe.folder / folder, script.parent / folder, script.parent / "config", script.parent]
    if found := next(filter(os.path.isfile, (candidate / file_name for candidate in folders)), None):
        read_config(found, recipe)
    elif not VERL_BUILTIN_CONFIG.fullmatch(file_name):
        recipe.unread.append(
            f"--config-name: {drop_unknowns(file_name)} was not found; copy it beside the recipe and import again"
        )


def _is_setting(argument: str) -> bool:
    return bool(OVERRIDE.fullmatch(argument)) and "." in argument.partition("=")[0]


def _describe_stray_call(call: Call) -> str:
    """Returns the message for a line of overrides that bash reads as a separate command, cut off from the launch."""
    keys = ", ".join(argument.partition("=")[0] for argument in call.argv if _is_setting(argument))
    return f"{call.location}: a comment or a missing backslash ends the command early, so verl never gets: {keys}"


def _last_key(recipe: Recipe) -> str:
    return next(reversed(recipe.settings), "the program")


def _sbatch_options(text: str) -> Iterator[tuple[str, str]]:
    for name, value in re.findall(r"^#SBATCH[ \t]+--?([\w-]+)[= \t]*(\S*)", text, re.MULTILINE):
        yield _SBATCH_LETTERS.get(name, name), value
