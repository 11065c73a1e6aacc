"""The private Slurm cluster, from a test."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.task import run_module, succeeded
from tests.support.waiting import wait_for

SCRIPT = str(Path(__file__).with_name("slurm-cluster"))


def broken_scontrol(parent):
    """A folder for PATH."""
    program = parent / "bin" / "scontrol"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'scontrol: not allowed on compute nodes' >&2\nexit 1\n")
    program.chmod(0o755)
    return program.parent


@dataclass(frozen=True)
class Cluster:
    folder: Path

    @property
    def login(self):
        """Put before a command, it runs that on the login node."""
        return [SCRIPT, "exec", str(self.folder)]

    def control(self, verb, *arguments, **settings):
        subprocess.run([SCRIPT, verb, self.folder, *arguments], check=True, env=os.environ | settings)

    def shell(self, *command):
        return succeeded(subprocess.run([*self.login, *map(str, command)], capture_output=True, text=True))

    def on_node(self, name, *command):
        return self.shell("srun", "--quiet", "--nodelist", name, "--cpus-per-task=1", *command)

    def runner(self, *arguments, env=None):
        return run_module("runner", *arguments, prefix=self.login, env=env)

    def status(self, run):
        return json.loads(succeeded(self.runner("status", run.path, "--json")))[0]

    def preempt(self):
        self.shell("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def wait_until_idle(self, seconds=600):
        wait_for(lambda: not self.shell("sh", "-c", "sleep 0.5; squeue --noheader"), "an empty queue", seconds)

    def job_processes(self):
        """Whatever runs on any node besides the cluster's own daemons."""
        own = ("slurm", "munge", "sleep 1000", "unshare", "ps -e")
        lines = self.shell("ps", "-e", "-o", "stat=,args=").splitlines()
        return [line for line in lines if not line.startswith("Z") and not any(word in line[:200] for word in own)]
