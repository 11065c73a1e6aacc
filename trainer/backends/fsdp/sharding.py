"""Divides a loaded model among the ranks: by transformers' plans for tensor and expert parallelism, and then by FSDP2.

On the packed path, the layers' weights are replaced by meta tensors before they are divided. Each rank then fills only
its own shards, from the memory-mapped files.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from trainer.backends.fsdp.general_model import GeneralPolicy
from trainer.backends.fsdp.layered_model import LayeredModel
from trainer.backends.fsdp.packed_model import PackedPolicy
from trainer.backends.fsdp.rank_context import Meshes
from trainer.backends.fsdp.shared_kv import protect_shared_kv
from trainer.backends.fsdp.unused_parameters import reduce_unused_parameters
from trainer.backends.hf.loading import language_model
from trainer.backends.hf.moe import experts_in, has_separate_experts
from trainer.backends.hf.stored_experts import unread_experts

# This silences DTensor's warning, on every rank, that a gather over two dimensions of a mesh takes two collectives.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

ReadSlice = Callable[[tuple[slice, ...]], Tensor]


def shard_model(
    policy: LayeredModel, meshes: Meshes, device: torch.device, dtype: torch.dtype, trains_tower: bool
) -> None:
    """Shards the model layer by layer. Trainable parameters become fp32, and the others `dtype`.

    `trains_tower` says whether a vision tower is trained. A micro-batch without images doesn't use the tower, so the
    tower's parameters must then be given zero gradients.
    """
    is_general, layers = isinstance(policy, GeneralPolicy), policy.separable_layers()
    sources = _take_weights(policy.lm, layers, dtype) if isinstance(policy, PackedPolicy) else {}
    _apply_plans(language_model(policy.lm), meshes)
    # On the general path, FSDP must not cast a layer's inputs, because some models keep their residual stream in fp32.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=not is_general)
    may_skip_parameters = is_general or has_separate_experts(policy)
    for experts in experts_in(policy) if meshes.expert else ():
        _shard_experts(experts, meshes, dtype)
    for module in (*layers, policy):
        for parameter in module.parameters():
            if not (isinstance(parameter, DTensor) or parameter.is_meta):
                parameter.data = parameter.data.to(_stored_dtype(parameter, dtype), copy=True)
        fully_shard(module, mesh=meshes.dense, mp_policy=precision)
        # The tower is a part of the root module, so a rank without images runs the same collectives as the others.
        if may_skip_parameters or (module is policy and trains_tower):
            reduce_unused_parameters(module)
    for layer in layers if sources else ():
        layer._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)
    _fill_shards(policy.lm, sources)
    if getattr(policy.lm.config.get_text_config(), "num_kv_shared_layers", 0):
        protect_shared_kv(policy.layers())
    for method in policy.forward_methods:
        register_fsdp_forward_method(policy, method)


def _stored_dtype(parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if parameter.requires_grad else dtype


def _take_weights(lm: Any, layers: Sequence[nn.Module], dtype: torch.dtype) -> dict[str, ReadSlice]:
    """Replaces the layers' parameters by meta tensors.

    Returns, for each parameter's name, a function that reads a slice of the original weight.
    """
    inside, sources = {module for layer in layers for module in layer.modules()}, dict[str, ReadSlice]()
    for prefix, module in lm.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)) if module in inside else ():
            full_name = f"{prefix}.{name}"
            sources[full_name] = unread_experts(lm, full_name) or weight.detach().__getitem__
            empty = torch.empty(weight.shape, dtype=_stored_dtype(weight, dtype), device="meta")
            module.register_parameter(name, nn.Parameter(empty, weight.requires_grad))
    return sources


@torch.no_grad()
def _fill_shards(lm: Any, sources: dict[str, ReadSlice]) -> None:
    for name in list(sources):
        weight, read = lm.get_parameter(name), sources.pop(name)
        shape, offset = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
        if all(shape):
            slices = tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
            weight.to_local().copy_(read(slices))


def _apply_plans(model: Any, meshes: Meshes) -> None:
    """Applies transformers' plans for tensor and expert parallelism to the layers.

    The plans don't split the embeddings or the LM head, because Baton's chunked head reads the whole weight.
    """
    if meshes.tensor and meshes.tensor.size() > 1:
        from transformers.distributed.tensor_parallel import apply_tensor_parallelism

        plan = {name: style for name, style in model.tp_plan.items() if name.startswith("layers.")}
        apply_tensor_parallelism(model, meshes.tensor, model._expand_parallel_plan(plan))
    if meshes.expert:
        from transformers.distributed.expert_parallel import apply_expert_parallelism

        plan = model._expand_parallel_plan(model.ep_plan)
        apply_expert_parallelism(model, meshes.expert, meshes.tensor, plan, ep_implementation="all_to_all")


def _shard_experts(experts: nn.Module, meshes: Meshes, dtype: torch.dtype) -> None:
    assert meshes.expert_shard is not None
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fully_shard(experts, mesh=meshes.expert_shard, mp_policy=precision)
    # An expert's gradient is a sum over the tokens of all ranks, like a dense weight's gradient. But FSDP divides each
    # gradient by the size of its own mesh, and the experts' mesh differs in size from the dense mesh. `factor` corrects
    # for that. `set_gradient_divide_factor` is not used, because it divides twice on some meshes.
    factor, hooked = meshes.expert_shard.size() / meshes.dense.size(), dict[int, Tensor]()

    def scale_gradients(module: nn.Module, inputs: Any) -> None:
        for gathered in module.parameters():
            if gathered.requires_grad and id(gathered) not in hooked:
                hooked[id(gathered)] = gathered
                gathered.register_hook(lambda gradient: gradient * factor)

    experts.register_forward_pre_hook(scale_gradients)


def by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Groups parameters by their mesh, since all the tensors of a fused operation must be on the same mesh."""
    groups: dict[Any, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        groups[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    return list(groups.values())


def average_copies(parameters: Iterable[Tensor], meshes: Meshes) -> None:
    """Averages the gradients of replicated weights, such as norms and routers, over the tensor-parallel ranks.

    The ranks' gradients are equal only up to rounding, so without this their copies of a weight would drift apart.
    """
    if meshes.tensor is None or meshes.tensor.size() == 1:
        return
    for gradient in (parameter.grad for parameter in parameters):
        if isinstance(gradient, DTensor) and (
            gradient.device_mesh.ndim == meshes.dense.ndim or gradient.placements[-1].is_replicate()
        ):
            torch.distributed.all_reduce(local := gradient.to_local(), group=meshes.tensor.get_group())
            local.div_(meshes.tensor.size())


def clip_gradient(parameters: Iterable[Tensor], max_norm: float) -> float:
    """Clips the norm of the whole gradient, and returns the norm before clipping."""
    groups = by_mesh(parameter for parameter in parameters if parameter.grad is not None)
    norms = [torch.nn.utils.get_total_norm([weight.grad for weight in group]) for group in groups]  # type: ignore[misc]
    total = torch.linalg.vector_norm(torch.stack([full_tensor(norm) for norm in norms] or [torch.zeros(())]))
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return float(total)


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_experts(stacked: Tensor, rank: int, lanes: int, expert_parallel: int) -> Tensor:
    """Returns the part of a layer's experts that this rank sends to a sampler.

    The experts are divided into `lanes` parts, one for each device of the sampler. This rank sends part `rank % lanes`.
    If `lanes` equals `expert_parallel`, the rank gathers only that part. Otherwise it first gathers all the experts.
    """
    if lanes != expert_parallel:
        return full_tensor(stacked).chunk(lanes)[rank % lanes]
    assert isinstance(stacked, DTensor)
    *sharded, by_expert = stacked.placements
    return stacked.redistribute(placements=[*(Replicate() for _ in sharded), by_expert]).to_local()
