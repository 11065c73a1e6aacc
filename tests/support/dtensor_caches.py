"""Keeps DTensor's caches warm from one test to the next.

DTensor works out the sharding of an operator once for each mesh, shape and thread. A real run pays for that in its
first step, but a test is little more than a first step. With cold caches, it is up to half of a test's time.
"""

import functools

from tests.support.process_groups import destroy_extra_groups, extra_groups

_mesh_groups = []


def share_between_threads():
    """Gives all threads one cache, because each in-process learner runs in a new thread."""
    import torch
    from torch.distributed.tensor import DTensor

    propagator = DTensor._op_dispatcher.sharding_propagator
    propagate = propagator.propagate_op_sharding_non_cached
    cached = functools.cache(propagate)

    def propagate_once(schema):
        # While torch.compile traces, shapes may be symbolic, and those can't be hashed.
        return propagate(schema) if torch.compiler.is_compiling() else cached(schema)

    propagator.propagate_op_sharding_non_cached = propagate_once


@functools.cache
def reuse_meshes():
    """Makes the learners of this process reuse their meshes. A cached sharding refers to its mesh and its groups."""
    from trainer.backends.fsdp import rank_context

    create = rank_context.init_device_mesh

    @functools.cache
    def create_once(*arguments, **options):
        before = extra_groups()
        mesh = create(*arguments, **options)
        _mesh_groups.extend(group for group in extra_groups() if group not in before)
        return mesh

    rank_context.init_device_mesh = create_once


def prepare_rank():
    """Prepares a shared rank for its next test: it keeps its meshes, and destroys its other process groups."""
    reuse_meshes()
    destroy_extra_groups(keep=_mesh_groups)
