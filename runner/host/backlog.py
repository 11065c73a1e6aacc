"""Holds the runs that have no Slurm job yet, and queues them as other jobs end.

A waiting run is stored as its `Ticket`, a small record that holds what is needed to queue a job for the run. The ticket
moves through these folders:

    submit ---- over the limit on submitted jobs -------------> logs/backlog/ --- a job of the sweep ends ---> sbatch
       `------- --after ---> PARENT/logs/dependents/ --- the parent finishes ---^

Just before a job ends, it queues runs from the backlog until Slurm refuses one. The ending job still counts towards the
limit at that moment, so the slot that it frees is filled only when the next job ends. No daemon is needed on the login
node.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from runner.host.tickets import BatchJob, EntryPoint, Refused, Ticket, ticket_name
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.stored import read_object
from trainer.system.files import list_folder, write_json


class Backlog:
    """The runs and auxiliary jobs that are waiting to be queued.

    `owner` is the folder of the sweep or run that they belong to.
    """

    def __init__(self, owner: str) -> None:
        self._owner, self._folder = owner, Path(owner, "logs", "backlog")

    def add(self, ticket: Ticket) -> None:
        ticket.mark_waiting(self._owner)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._file(ticket), asdict(ticket))

    def tickets(self) -> list[Ticket]:
        return list(filter(None, map(_read_ticket, list_folder(self._folder))))

    def withdraw(self, ticket: Ticket) -> None:
        self._file(ticket).unlink(missing_ok=True)
        if ticket.is_valid():
            ticket.mark_waiting(None)

    def _file(self, ticket: Ticket) -> Path:
        return self._folder / f"{ticket.position:06d}-{ticket_name(ticket.run)}"

    def feed(self, entry: EntryPoint, is_on_node: bool = True) -> Refused | None:
        """Queues the waiting runs in order until Slurm refuses one. Returns that refusal, or None if there was none."""
        for file in list_folder(self._folder):
            # Several jobs may end at once. Only one of them succeeds in renaming the file, so the run is queued once.
            claimed = file.with_name(f".claimed-{file.name}")
            if file.name.startswith(".") or not (ticket := _read_ticket(file)):
                continue
            try:
                file.rename(claimed)
            except FileNotFoundError:
                continue
            try:
                if ticket.is_valid():
                    ticket.queue(entry, is_on_node=is_on_node)
            except Refused as refusal:
                claimed.rename(file)
                if not refusal.is_limit:
                    ticket.mark_waiting(self._owner, str(refusal))
                return refusal
            claimed.unlink()
        return None


def add_dependent(parent: RunFolder, ticket: Ticket) -> None:
    """Records in the parent's folder that the ticket's run is to start when the parent finishes (`--after`)."""
    _dependents(parent).mkdir(parents=True, exist_ok=True)
    write_json(_dependents(parent) / ticket_name(ticket.run), asdict(ticket))


def find_dependent(parent: RunFolder, run: RunFolder) -> Ticket | None:
    return _read_ticket(_dependents(parent) / ticket_name(run))


def forget_dependents(parent: RunFolder) -> None:
    shutil.rmtree(_dependents(parent), ignore_errors=True)


def release_dependents(parent: RunFolder, job_id: str) -> list[str]:
    """Moves the runs that were waiting for `parent` into their backlogs, and returns the owners of those backlogs.

    `job_id` is the job in which the parent finished. A run whose job has a Slurm dependency on `job_id` is not moved,
    because Slurm will start it. A run whose job depended on an earlier job of the parent needs a new job, because Slurm
    cancelled its job when that earlier one ended.
    """
    owners = []
    for ticket in filter(None, map(_read_ticket, list_folder(_dependents(parent)))):
        if ticket.after_job != job_id and ticket.is_valid():
            owners.append(BatchJob.read(ticket.batch_file).owner)
            Backlog(owners[-1]).add(ticket)
    forget_dependents(parent)
    return list(dict.fromkeys(owners))


def _dependents(parent: RunFolder) -> Path:
    return parent.logs / "dependents"


def _read_ticket(file: Path) -> Ticket | None:
    """Returns the ticket in a file, or None if the file is unreadable or belongs to another user.

    Another user's ticket is ignored because its job would run under this user's account.
    """
    with contextlib.suppress(BadInput, OSError, TypeError):
        if file.stat().st_uid == os.geteuid():
            return Ticket(**read_object(file))
    return None
