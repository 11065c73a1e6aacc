"""The keys of job and site files. The docstring of each key is its entry in docs/reference.md."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from hardware import DEFAULT_ACCELERATOR, PLATFORMS
from runner.job.container_schema import ContainerOptions, Requirement, require_long_option
from runner.job.units import Megabytes, Minutes, Nodes, most_nodes
from trainer.config.fields import LocalPath, Many, Named, Options, Section, resolve_path
from trainer.errors import suggest

MAX_NAME_BYTES = 200
NAME_RULE = f"a name is up to {MAX_NAME_BYTES} letters, digits and `_.,=+-`, and starts with a letter, a digit or `_`"

PLAIN_SBATCH_OPTIONS = {"partition", "account", "qos", "constraint", "exclude"}
"""The keys under `slurm` that are passed to `sbatch` unchanged."""
OWNED_SBATCH_OPTIONS = {
    **{key: f"set slurm.{key}" for key in PLAIN_SBATCH_OPTIONS},
    "nodes": "set resources.nodes",
    "time": "set resources.time",
    "cpus-per-task": "set resources.cpus_per_device",
    "job-name": "set name",
    "signal": "set slurm.warning_seconds",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"), "it runs one task per node"),
    **dict.fromkeys(("output", "error", "open-mode", "chdir"), "logs go to the run's folder"),
    **dict.fromkeys(("array", "wrap", "wait", "test-only", "parsable"), "Baton queues the job"),
}
"""The `sbatch` options that `slurm.extra` may not set, each with the advice that its error message gives."""
MAX_DEVICES_PER_NODE, MAX_DEVICES, MAX_CPUS = 1024, 200_000, 65_533
"""Upper limits that no real cluster reaches. `MAX_CPUS` comes from Slurm, which stores a CPU count in 16 bits."""


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.,=+-]*", text)) and len(text.encode()) <= MAX_NAME_BYTES


def cluster_error(name: str | None) -> str | None:
    is_several = name and ("," in name or name == "all")
    return f"{name} names several clusters, whose job ids can't be told apart; name one" if is_several else None


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be one line of text")
    return text


def _no_backslash(text: str) -> str:
    if "\\" in text:
        raise ValueError("can't hold a backslash, which sbatch reads as an escape even within quotes")
    return text


def _program(value: Any) -> str:
    """Makes a program's path absolute. A bare name is returned unchanged, and is looked up on the nodes' PATH.

    A path is resolved here because no shell expands it later, and the job starts in another folder.
    """
    return str(value) if re.fullmatch(r"\w[\w.+-]*", str(value)) else str(resolve_path(value))


Line = Annotated[str, AfterValidator(_one_line)]
SbatchValue = Annotated[Line, AfterValidator(_no_backslash)]


class Resources(Section):
    accelerator: str = DEFAULT_ACCELERATOR
    """The kind of device, by PyTorch's name for it. With `cpu`, each device is one worker process."""
    nodes: Nodes = 1
    """The number of nodes, or a range such as `2-4`. With a range, each attempt gets as many nodes as Slurm can give
    without delaying its start."""
    devices_per_node: Annotated[PositiveInt, Field(le=MAX_DEVICES_PER_NODE)] = 1
    """The number of devices on each node."""
    cpus_per_device: Annotated[PositiveInt, Field(le=MAX_CPUS)] | None = None
    """The number of CPU cores for each device. Defaults to 8 with an accelerator, and 2 with `cpu`. Without Slurm, the
    devices share this machine's cores by default."""
    memory_per_device: Megabytes | None = None
    """The host memory for each device, such as `110G`. Defaults to 60G with an accelerator, and 4G with `cpu`."""
    device_memory: Megabytes | None = None
    """The memory of one device, such as `40G`, which `check` uses for its estimates. Defaults to the usual size for the
    accelerator."""
    time: Minutes = 12 * 60
    """The time limit of one attempt, as `HOURS:MM:SS`, `DAYS-HOURS:MM:SS` or a number of minutes."""

    @field_validator("accelerator")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in PLATFORMS:
            raise ValueError(f"no such accelerator; {suggest(name, list(PLATFORMS))}")
        return name

    @field_validator("devices_per_node")
    @classmethod
    def _plausible_total(cls, devices: int, info: ValidationInfo) -> int:
        if (total := devices * most_nodes(info.data.get("nodes", 1))) > MAX_DEVICES:
            raise ValueError(f"with resources.nodes, this makes {total:,} devices; the limit is {MAX_DEVICES:,}")
        return devices


class Slurm(Section):
    cluster: SbatchValue | None = None
    """The cluster, at a site that has several. It is passed to every Slurm command as `--clusters`. Defaults to
    `$SLURM_CLUSTERS`."""
    partition: SbatchValue | None = None
    """The partition, passed to `sbatch --partition`."""
    cpu_partition: SbatchValue | None = None
    """The partition for jobs that need no accelerator, such as `export`. If it is set, those jobs leave out
    `constraint` and any request for devices in `extra`. Defaults to `partition`."""
    account: SbatchValue | None = None
    """The account to charge, passed to `sbatch --account`."""
    qos: SbatchValue | None = None
    """The quality of service, passed to `sbatch --qos`."""
    constraint: SbatchValue | None = None
    """The node features to require, passed to `sbatch --constraint`."""
    exclude: SbatchValue | None = None
    """The nodes to avoid, passed to `sbatch --exclude`."""
    gres: SbatchValue | None = None
    """The devices to ask for with `sbatch --gres`, such as `gpu:a100`. Leave out the count."""
    request: Literal["gres", "gpus-per-node"] = "gres"
    """The `sbatch` option with which a job asks for its devices: `gres` or `gpus-per-node`."""
    srun: Many[Line] = Field(default_factory=list)
    """More options for the `srun` that starts the job on its nodes, such as `[--environment=my.toml]`."""
    warning_seconds: Annotated[int, Field(gt=0, le=65535)] | None = None
    """How long before its time limit an attempt is told to save a checkpoint and stop. Defaults to 300, or to a quarter
    of the limit if that is less."""
    python: Annotated[Line, BeforeValidator(_program)] | None = None
    """The Python interpreter on the compute nodes. Defaults to the interpreter that submits the job. With a
    container, this interpreter runs only the supervisor, so any Python from 3.9 on will do."""
    architecture: Literal["x86_64", "aarch64"] | None = None
    """The CPU architecture of the compute nodes: `x86_64` or `aarch64`. Defaults to that of the machine that submits
    the job."""
    extra: Options = Field(default_factory=dict)
    """Other `sbatch` options, by their long names. Use `true` for a flag that takes no value. Set `mem`, `gres` or
    `requeue` to `false` to stop Baton from passing that option."""

    @field_validator("gres")
    @classmethod
    def _without_count(cls, gres: str | None) -> str | None:
        if gres and re.search(r":\d{1,2}$", gres):
            raise ValueError("give the name alone; the count is resources.devices_per_node")
        return gres

    @field_validator("cluster")
    @classmethod
    def _one_cluster(cls, name: str | None) -> str | None:
        if error := cluster_error(name):
            raise ValueError(error)
        return name

    @field_validator("srun")
    @classmethod
    def _srun_options(cls, options: list[str]) -> list[str]:
        for option in options:
            name = require_long_option(option)
            if name in ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "output", "error", "export"):
                raise ValueError(f"Baton sets --{name} itself")
        return options

    @field_validator("extra")
    @classmethod
    def _plain_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = {key.removeprefix("--").replace("_", "-"): value for key, value in options.items()}
        for key, value in options.items():
            if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
                raise ValueError(f"{key!r} is not a long option of sbatch")
            # sbatch accepts any unambiguous prefix of an option's name.
            if owned := min((option for option in OWNED_SBATCH_OPTIONS if option.startswith(key)), default=None):
                raise ValueError(f"Baton sets --{owned} itself: {OWNED_SBATCH_OPTIONS[owned]}")
            if isinstance(value, dict | list) or not str(value).isprintable():
                raise ValueError(f"{key} must be one line of text, a number, true or false")
            _no_backslash(str(value))
        return options


class Network(Section):
    interface: Line | None = None
    """The network interface for traffic between nodes. Defaults to the one that a node's hostname resolves to."""
    join_seconds: PositiveFloat = 300.0
    """How long the nodes wait for each other at startup before the job fails."""
    ray_token: bool = True
    """Whether Ray must use token authentication. Set it to `false` to use a version of Ray that lacks this feature.
    Anyone who can reach Ray's ports can then run code as you."""


class Site(Section):
    resources: Resources = Resources()
    slurm: Slurm = Slurm()
    container: ContainerOptions = ContainerOptions()
    network: Network = Network()
    output: LocalPath | None = None
    """The folder in which run folders are created. It must be on storage that all nodes share. Defaults to `./runs`."""
    cache: LocalPath | None = None
    """The folder for downloaded models, data, container images and requirements. Defaults to the Hugging Face cache for
    models and data, and to `~/.cache/baton` for images and requirements."""
    env: Named[str] = Field(default_factory=dict)
    """Environment variables for the job. Values are not expanded. For `PATH`, `LD_LIBRARY_PATH` and `PYTHONPATH`, the
    value is prepended to the existing one. Secrets are refused: export them before you submit."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Overrides of config keys, such as `{optim.lr: 1e-6}`."""
    setup: Many[str] = Field(default_factory=list)
    """Shell commands that run on the host before the job starts, such as `module load`. If one fails, the job fails."""
    max_device_hours: PositiveFloat | None = None
    """The budget of device-hours for a run, or for each point of a sweep, over all its attempts. When the budget is
    spent, the run saves a checkpoint and stops."""
    stall_minutes: PositiveFloat = 30.0
    """The hang timeout. An attempt is ended if it completes no work for this long. Generating a response, running a
    micro-batch and loading a model each count as work."""
    max_fruitless_attempts: PositiveInt = 3
    """The number of consecutive attempts without progress after which the run fails. Attempts that were preempted or
    lost a node don't count."""

    @field_validator("env")
    @classmethod
    def _plain_variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise ValueError(f"{name!r} can't be an environment variable")
        return variables


class SweepOptions(Section):
    variants: Named[Any] = Field(default_factory=dict)
    """Named sets of overrides, such as `{baseline: {}, wide: {algorithm.clip_high: 0.28}}`. Each variant is combined
    with every point of the grid and every random draw."""
    grid: Named[Any] = Field(default_factory=dict)
    """The axes of a grid search: a list of values for each dotted key. Every combination is a point."""
    random: Named[Any] = Field(default_factory=dict)
    """The axes of a random search: a distribution for each dotted key, as `{uniform: [LOW, HIGH]}`, `{log_uniform:
    [LOW, HIGH]}` or `{choice: [...]}`."""
    random_draws: PositiveInt | None = None
    """The number of random draws. Each draw sets all `random` keys, and is combined with the grid and the variants."""
    random_seed: NonNegativeInt = 0
    """The seed for the random draws."""
    max_parallel: PositiveInt | None = None
    """The maximum number of points that Slurm runs at once. By default there is no limit."""


class Job(Site):
    name: str
    """The name of the run and of its folder. Defaults to the job file's name without its extension."""
    config: LocalPath
    """The config file that describes the training."""
    code: Many[LocalPath] = Field(default_factory=list)
    """Folders or files of your code to copy into the run and make importable. If the config names a code file that
    this list doesn't cover, that file is copied too, along with the other Python files in its folder."""
    requirements: Many[Requirement] = Field(default_factory=list)
    """Extra Python packages to install. They never replace a package that the image or the nodes' Python already
    has."""

    sweep: SweepOptions = SweepOptions()

    @field_validator("name")
    @classmethod
    def _folder_name(cls, name: str) -> str:
        if not is_name(name):
            raise ValueError(NAME_RULE)
        return name
