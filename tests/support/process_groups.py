"""Destroys the process groups that finished engines leave behind.

Every engine creates a gloo group, whose thread wakes 100 times a second for as long as the process lives. A real run
has a few, but a test process would collect hundreds, and spend much of its time on them.
"""

import contextlib
import sys


def extra_groups():
    """Returns every process group but the default one, without importing torch."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return [group for group in c10d._world.pg_map if group is not c10d.GroupMember.WORLD] if c10d else []


def destroy_extra_groups(keep=()):
    for group in extra_groups():
        if group not in keep:
            sys.modules["torch.distributed"].destroy_process_group(group)


@contextlib.contextmanager
def destroying_new_groups():
    before = extra_groups()
    try:
        yield
    finally:
        destroy_extra_groups(keep=before)
