import gc
import importlib.util
import os
import shutil
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import pytest

from hardware import HOST, detect_platform
from tests.support import sglang
from tests.support.cluster import private_cluster, set_up_login
from tests.support.containers import HOST_PYTHON, IMAGE
from tests.support.devices import ACCELERATORS, using
from tests.support.dtensor_caches import share_between_threads
from tests.support.models import save_tiny_model
from tests.support.process_groups import destroying_new_groups
from tests.support.task import ROOT, Task
from trainer.system.processes import import_and_tune_memory

SUPPORT = ROOT / "tests" / "support"


def skip_reason(suite, is_on_device=False):
    """Returns what this machine lacks for a suite, or None."""
    if suite == "slurm":
        found = shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")
        return None if found and os.geteuid() == 0 else "needs root and Slurm (make test-deps)"
    if suite == "apptainer":
        is_ready = IMAGE.exists() and HOST_PYTHON.exists() and os.geteuid() == 0
        return None if is_ready else "needs root, Apptainer, its image and Python 3.9 (make test-deps, with micromamba)"
    if suite == "sandbox":
        return None if shutil.which("bwrap") else "needs bubblewrap (make test-deps)"
    if suite == "sglang":
        is_ready = importlib.util.find_spec("sglang") if is_on_device else sglang.PACKAGES.exists()
        return None if is_ready else "needs SGLang (make test-deps)"
    spec = importlib.util.find_spec("vllm")
    if is_on_device:
        return None if spec else "needs vLLM"
    has_kernels = spec and Path(spec.origin).with_name("_C_AVX2.abi3.so").exists()
    return None if has_kernels else "needs vLLM with CPU kernels (make test-deps)"


def pytest_configure():
    # As in support/startup/sitecustomize.py, for the imports of this process.
    gc.set_threshold(1_000_000)
    # The hub's client reads this as the tests are collected.
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Groups and orders the tests for xdist's workers.

    The tests of a file share engines, and so a worker. A Slurm test has its own cluster, and is a group by itself
    unless it names one. Slurm tests and files alternate, so that the cores stay busy: the Slurm tests that mostly wait
    come first, beside the files that compute most. The quick files come last, and even out the workers' ends.
    """
    if not config.pluginmanager.hasplugin("xdist"):
        return
    slurm_groups, file_groups = defaultdict(list), defaultdict(list)
    for item in items:
        if item.get_closest_marker("slurm"):
            named = item.get_closest_marker("xdist_group")
            slurm_groups[named.args[0] if named else item.nodeid].append(item)
        else:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
            file_groups[item.path].append(item)
    ordered = (
        sorted(slurm_groups.values(), key=lambda group: "stub_trainer" not in group[0].fixturenames),
        sorted(file_groups.values(), key=expected_cost, reverse=True),
    )
    items[:] = [item for pair in zip_longest(*ordered, fillvalue=()) for group in pair for item in group]


def expected_cost(group):
    """Returns a sort key: whether a group starts an engine or Apptainer, and then how many slow tests it has."""
    marks = [mark.name for item in group if not item.get_closest_marker("device") for mark in item.iter_markers()]
    return bool({"vllm", "sglang", "apptainer"} & {*marks}), marks.count("slow")


def pytest_runtest_setup(item):
    for suite in ("slurm", "apptainer", "sandbox", "vllm", "sglang"):
        if item.get_closest_marker(suite) and (reason := skip_reason(suite, bool(item.get_closest_marker("device")))):
            pytest.skip(reason)
    if item.get_closest_marker("several_devices") and (
        detect_platform().device_count() < 2 or not importlib.util.find_spec("ray")
    ):
        pytest.skip("needs two devices and Ray")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With BATON_NO_SKIPS, a skipped test fails, unless it needs an accelerator."""
    report = yield
    if report.skipped and os.environ.get("BATON_NO_SKIPS") and not item.get_closest_marker("device"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATON_SITE", os.devnull)
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, SUPPORT / "startup"))))
        # Tiny models gain nothing from threads, and a result's last bits depend on their number.
        patch.setenv("OMP_NUM_THREADS", "1")
        for name in ("PYTHONDONTWRITEBYTECODE", "WANDB_MODE", "WANDB_API_KEY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def fresh_login(request, tmp_path_factory, monkeypatch):
    set_up_login(monkeypatch, tmp_path_factory, uses_vllm=bool(request.node.get_closest_marker("vllm")))


@pytest.fixture(autouse=True)
def no_leaked_process_groups():
    with destroying_new_groups():
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import_and_tune_memory("trainer.build")
    import torch

    torch.set_num_threads(1)
    # Tests on a device replace the default process group, and a shared cache would keep meshes of the old one.
    if not detect_platform().is_accelerator:
        share_between_threads()
    # Without a GPU, torch 2.10 keeps a pointer into the first thread that does this, and learners' threads end.
    with torch._subclasses.FakeTensorMode():
        pass
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def task(tmp_path, tiny_model):
    return Task.create(tmp_path / "task", tiny_model)


@pytest.fixture
def stub_trainer(monkeypatch):
    """Makes every job that the test starts run `support/stub_trainer.py`. It is for tests of the runner's own logic."""
    monkeypatch.setenv("BATON_TESTS_STUB_TRAINER", str(SUPPORT / "stub_trainer.py"))


@pytest.fixture(params=[pytest.param(HOST, id=HOST.name), *ACCELERATORS])
def platform(request):
    with using(request.param) as chosen:
        yield chosen


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    with using(request.param) as chosen:
        yield chosen


@pytest.fixture
def start_cluster():
    with private_cluster() as start:
        yield start
