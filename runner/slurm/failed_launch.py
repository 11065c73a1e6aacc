"""Generates the part of the batch script that requeues a job after a failed launch.

Normally a supervisor requeues the job. These lines take over if `srun` ends before any supervisor could do so.
A "try" is one execution of the batch script. The script tells these cases apart:

    what happened                            srun's exit code             the job is
    SIGTERM came while Python was starting   143                          requeued
    a supervisor was killed                  128 plus the signal          requeued
    Slurm could not launch a node's task     Slurm's error, mostly >127   requeued, excluding that node
    Python failed to start after a requeue   below 128                    requeued, excluding the head node
    Python has never started in this job     below 128                    not requeued: a setting is probably wrong
"""

import shlex
import signal
from pathlib import Path

from runner.host.exclusion import CHOOSE_EXCLUSION
from runner.host.scontrol import ACTIVE_STATES

_STARTED = "'^submitit INFO'"
"""A pattern for the first line that the head node's Python logs."""


def before_srun(batch_logs: Path) -> list[str]:
    """Returns the script lines that record the batch log's size, which is where this try's output begins."""
    return [
        "job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}",
        f'aborts={shlex.quote(str(batch_logs))}/"$job".aborts',
        "log=${aborts%.aborts}_0_log.out",
        'logged_bytes=$(wc -c <"$log")',
    ]


def after_srun(max_aborts: int) -> list[str]:
    """Returns the script's last lines, which requeue the job if the launch failed.

    The job is requeued at most `max_aborts` times. The file `$aborts` counts the failed tries, with one line for each.
    A try that was ended by SIGTERM is not counted. `$faulty` lists the nodes to blame for the failure.
    """
    terminated = 128 + signal.SIGTERM
    return [
        "code=$?",
        "[ $code != 0 ] || exit 0",
        CHOOSE_EXCLUSION,
        'this_try() { tail -c +$((logged_bytes + 1)) "$log"; }',
        r"faulty=$(this_try | sed -n 's/^srun: error: Task launch .* failed on node \([^:]*\):.*/\1/p' | paste -sd,)",
        f'if [ -z "$faulty" ] && [ $code != {terminated} ] && ! this_try | grep -q {_STARTED}; then',
        f'  if [ $code -ge 128 ] || grep -q {_STARTED} "$log"; then faulty=$SLURMD_NODENAME; fi',
        "fi",
        '[ $code -ge 128 ] || [ -n "$faulty" ] || exit $code',
        'excluded=${faulty:+$(choose_exclusion "$job" "$faulty")}',
        f'scontrol show job "$job" | grep -qE "JobState=({"|".join(ACTIVE_STATES)})" || exit $code',
        f'[ $code = {terminated} ] || echo $code >>"$aborts" || exit $code',
        f'[ "$(cat "$aborts" 2>/dev/null | wc -l)" -le {max_aborts} ] || exit $code',
        "trap '' TERM  # The requeue sends it.",
        'if scontrol requeue "$job" && [ -n "$excluded" ]; then',
        '  scontrol update JobId="$job" ExcNodeList="$excluded" && echo "The next try avoids $excluded."',
        "fi",
        "exit $code",
    ]
