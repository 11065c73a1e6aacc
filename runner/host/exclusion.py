"""Keeps a requeued job off the nodes that could not launch it.

Slurm lets a user set `ExcNodeList` only once the job has been requeued, and doesn't check that enough nodes remain. So
the list is chosen and tested with `sbatch --test-only` first, and is set after the requeue. The function that chooses
the list is written in bash, because the batch script also calls it, possibly on a node where Python can't start.
"""

from __future__ import annotations

import subprocess
from collections.abc import Sequence

CHOICE_SECONDS = 60

CHOOSE_EXCLUSION = r"""
# Prints the ExcNodeList that keeps job $1 off the nodes $2, or nothing if the job could then never start.
# Nodes that failed earlier stay on the list if enough other nodes remain. The nodes in slurm.exclude always stay.
choose_exclusion() {
  local script kept nodes
  script=$(scontrol write batch_script "$1" -) || return
  for kept in \
    "$(scontrol show job "$1" | sed -n 's/.*ExcNodeList=\([^( ][^ ]*\).*/\1/p')" \
    "$(sed -n 's/^#SBATCH --exclude=//p' <<<"$script" | tr -d "'")"; do
    nodes=${kept:+$kept,}$2
    if grep -v '^#SBATCH --dependency=' <<<"$script" | sbatch --test-only --exclude="$nodes" &>/dev/null; then
      echo "$nodes"
      return
    fi
  done
}"""


def choose_exclusion(job_id: str, nodes: Sequence[str]) -> str | None:
    """Returns the `ExcNodeList` that keeps the job off these nodes, or None if the job might then never start."""
    command = ["bash", "-c", f'{CHOOSE_EXCLUSION}\nchoose_exclusion "$@"', "bash", job_id, ",".join(nodes)]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=CHOICE_SECONDS).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
