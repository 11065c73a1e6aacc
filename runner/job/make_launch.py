"""Converts a plan to a `Launch`, from which the nodes can start the job without importing the job schema."""

import os
from collections.abc import Sequence
from pathlib import Path

from runner.host.container import PODMAN, PYXIS, Container
from runner.host.launch import Launch, root_folder
from runner.job.images import image_argument
from runner.job.plan import Plan, output_folder
from runner.job.token_files import token_folder
from trainer.run.folder import TOKEN_CACHE_VARIABLE, RunFolder
from trainer.system.user_code import CODE_PATH_VARIABLE

CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def make_launch(plan: Plan, code_path: Sequence[Path], packages: Path | None = None) -> Launch:
    """Builds the `Launch` of a plan.

    `code_path` lists the folders from which the user's code is imported. `packages` is the folder in which the job's
    requirements are installed.
    """
    job, platform, resources = plan.job, plan.platform, plan.job.resources
    visibility, is_resumable = platform.visibility_variable, plan.command is None or plan.command.is_resumable
    variables: dict[str, str | None] = {
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **({"PYTHONNOUSERSITE": "1"} if plan.image else {}),
        CODE_PATH_VARIABLE: os.pathsep.join(map(str, code_path)) or None,
        TOKEN_CACHE_VARIABLE: str(token_folder(plan.root)),
        # submitit's local executor overwrites the visible devices, so the user's value is restored.
        **({visibility: os.environ.get(visibility)} if plan.is_on_this_machine and visibility else {}),
        **platform.job_env(),
        **(platform.interface_env(job.network.interface) if job.network.interface else {}),
        **job.env,
    }
    return Launch(
        is_local=plan.is_local,
        python=plan.node_python,
        accelerator=platform.name,
        nodes=int(resources.nodes),
        devices_per_node=resources.devices_per_node,
        cpus_per_node=plan.cpus_per_node,
        megabytes_per_node=plan.megabytes_per_node,
        needs_ray=plan.may_need_ray and (not plan.command or plan.command.replaces_train),
        interface=job.network.interface,
        join_seconds=job.network.join_seconds,
        ray_token=job.network.ray_token,
        variables=variables,
        cache_variables=[*CACHE_VARIABLES, *platform.cache_variables],
        limit_seconds=resources.time * 60,
        warning_seconds=plan.warning_seconds,
        # A command that is not resumable, such as a user's `exec` command, has no heartbeat and saves no progress. So
        # its stall timeout is the whole time limit, and the command is not retried.
        stall_seconds=(job.stall_minutes if is_resumable else resources.time) * 60,
        max_fruitless_attempts=job.max_fruitless_attempts if is_resumable else 1,
        max_device_hours=job.max_device_hours,
        host_libraries=str(plan.root.host_libraries),
        step_nodes=plan.allocation.nodes[: resources.nodes] if plan.allocation else None,
        after=str(plan.after.path) if plan.after else None,
        command=plan.command,
        container=_container(plan, packages) if plan.image else None,
        setup_scripts=list(platform.setup_scripts),
        python_path=[str(path) for path in (plan.root.baton_code, packages) if path],
        mask_variable=visibility,
        is_exclusive=job.slurm.extra.get("exclusive") is True and not plan.is_local,
    )


def _container(plan: Plan, packages: Path | None) -> Container:
    """Returns the container's settings, with the paths that must be mounted.

    Code and data need no mounts of their own, because they are copied into the run's folder. That folder's parent is
    mounted instead of the folder itself, because a run's name may contain commas, and commas separate mounts.
    """
    job, platform = plan.job, plan.platform
    output = root_folder(RunFolder(output_folder(job) / job.name)).parent
    paths = [
        *(output, job.cache, packages, *plan.folders),
        plan.after.path.parent if plan.after else None,
        *(
            model if model.is_absolute() else _hub_folder(job.cache)
            for model in map(Path, plan.config.model_paths.values())
        ),
    ]
    return Container(
        runtime=job.container.runtime,
        image=image_argument(job),
        site_mounts=job.container.mounts,
        paths=[str(path) for path in paths if path],
        driver_paths=list(platform.driver_paths),
        device_flags=list(platform.podman_flags if job.container.runtime == PODMAN else platform.apptainer_flags),
        device_variables=dict(platform.enroot_variables) if job.container.runtime == PYXIS else {},
        setup=job.container.setup,
        options=job.container.options,
    )


def _hub_folder(cache: Path | None) -> Path:
    """Returns the cache folder to mount for a model from the Hub. The model's own subfolder is not known yet."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return cache or Path(HF_HUB_CACHE)
