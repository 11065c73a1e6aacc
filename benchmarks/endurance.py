"""Whether a long run's memory and step time stay flat: 1,000 steps of the tests' tiny task.

python benchmarks/endurance.py [KEY=VALUE...]

A step's time is given in processor seconds too, which other work on the machine disturbs less.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.models import save_tiny_model
from tests.support.task import ROOT, Task, metrics_of

STEPS, STRETCH = 1000, 100
SETTINGS = [
    f"trainer.steps={STEPS}",
    # So low that the responses keep their lengths, and the groups their advantages.
    "optim.lr=1e-7",
    *("validation.every_steps=20", "checkpoint.every_steps=20", "logging.trackers=tensorboard"),
]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        task = Task.create(Path(folder, "task"), save_tiny_model(Path(folder, "model")))
        command, used = task.train_command(task.validation, *SETTINGS, *sys.argv[1:]), 0.0
        with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as trainer:
            print("steps       MiB  files  threads  s a step  processor s")
            for line in trainer.stdout:
                if not (match := re.search(r" step (\d+)/", line)) or (step := int(match[1])) % STRETCH:
                    continue
                family = [trainer, *trainer.children(recursive=True)]
                memory, files = sum(own.memory_info().rss for own in family), sum(own.num_fds() for own in family)
                threads = sum(own.num_threads() for own in family)
                before, used = used, sum(sum(own.cpu_times()[:2]) for own in family)
                if step:
                    seconds = median(own["timing_s/step"] for own in metrics_of(task.run())[-STRETCH:])
                    cells = f"{memory / 2**20:5.0f}  {files:5}  {threads:7}  {seconds:8.3f}"
                    print(f"to {step:5}  {cells}  {(used - before) / STRETCH:11.3f}", flush=True)
        sys.exit(trainer.returncode)


if __name__ == "__main__":
    main()
