"""The adapter of PyTorch. Its modules, optimizers and schedulers have a `state_dict` already."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from checkpointing.errors import CheckpointError
from checkpointing.format import dtypes
from checkpointing.format.encoding import Tags
from checkpointing.state import kinds
from checkpointing.state.frameworks import Kind

NAME, IS_MUTABLE = "torch", True

# NumPy and PyTorch exchange only the types that both have built in. Others travel as integers.
_INTEGERS = {1: "uint8", 2: "int16"}


def kind_of(cls: type) -> Kind | None:
    return Kind.GENERATOR if issubclass(cls, torch.Generator) else None


def role_of(value: Any) -> str | None:
    if isinstance(value, torch.nn.Module):
        return "weights"
    return "optimizer" if isinstance(value, torch.optim.Optimizer) else None


def parameters(part: Any) -> dict[str, Any]:
    """A module's parameters by name, or a tensor itself if it is trained. Empty for the rest.

    Those of a Keras layer go by the keys of its variables, since it generates their names.
    """
    if (kind := kinds.kind_of(part.__class__)) is Kind.VARIABLE:
        part = part.value
    if isinstance(part, torch.nn.Module) and kind is not Kind.LAYER:
        return dict(part.named_parameters(remove_duplicate=False))
    return {"": part} if is_tensor(part) and part.requires_grad and part.is_leaf else {}


class GeneratorState:
    """A generator's position. The module `torch.random` stands for those of the CPU and of CUDA."""

    def __init__(self, value: Any) -> None:
        self._generator = torch.default_generator if value is torch.random else value
        self._with_cuda = value is torch.random

    def state_dict(self) -> dict[str, Any]:
        state = {"state": self._generator.get_state()}
        if self._with_cuda and torch.cuda.is_initialized():
            return {**state, "cuda": torch.cuda.get_rng_state_all()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["state"])
        torch.cuda.set_rng_state_all(state.get("cuda", [])[: torch.cuda.device_count()])


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_storable(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and str(tensor.dtype).removeprefix("torch.") in dtypes.NUMBERS


def signature(tensor: Any) -> Hashable:
    return (
        tensor.dtype,
        tensor.shape,
        _order(tensor),
        tensor.device,
        tensor.requires_grad,
        tensor.is_leaf,
    )


def stack(tensors: Sequence[Any]) -> tuple[np.ndarray, Tags]:
    first = tensors[0]
    name = str(first.dtype).removeprefix("torch.")
    with torch.no_grad():
        if len(tensors) == 1:
            rows = first.to("cpu", copy=True, memory_format=torch.contiguous_format)[None]
        else:
            rows = torch.stack([t.cpu() for t in tensors] if first.is_cuda else list(tensors)).cpu()
    dtype = dtypes.to_numpy(name)
    if dtype.isbuiltin != 1:
        rows = rows.view(getattr(torch, _INTEGERS[dtype.itemsize]))
    tags: Tags = {"device": str(first.device)} | ({"grad": True} if first.requires_grad else {})
    tags |= {} if first.is_leaf else {"graph": True}
    if order := _order(first):
        tags["order"] = list(order)
    return rows.numpy(force=True).view(dtype), tags


def make(array: np.ndarray, tags: Tags, like: Any, in_place: bool) -> Any:
    dtype = getattr(torch, array.dtype.name)
    fills = in_place and is_tensor(like) and (like.shape, like.dtype) == (array.shape, dtype)
    array = array if fills and array.flags.carray else array.copy()
    if array.dtype.isbuiltin == 1:
        tensor = torch.from_numpy(array)
    else:
        tensor = torch.from_numpy(array.view(_INTEGERS[array.itemsize])).view(dtype)
    if fills:
        with torch.no_grad():
            return like.copy_(tensor)
    if "order" in tags:
        tensor = torch.empty_permuted(tensor.shape, tags["order"], dtype=tensor.dtype).copy_(tensor)
    if not tags.get("on_host"):
        tensor = tensor.to(like.device if is_tensor(like) else _present(tags.get("device", "cpu")))
    if tags.get("graph"):  # Unlike a leaf, it may be added to in place.
        tensor.requires_grad_().register_hook(_refuse_backward)
        return tensor.clone()
    return tensor.requires_grad_() if tags.get("grad") else tensor


def _refuse_backward(gradient: Any) -> None:
    raise CheckpointError(
        "A backward pass has reached a tensor that was restored without its graph.",
        "Use up each graph before a save, as by ending the epoch after the update, or detach it.",
    )


def leaves(value: Any) -> None:
    """PyTorch has no containers of its own in a state."""


def _order(tensor: Any) -> tuple[int, ...] | None:
    """The axes' order in memory, as under `channels_last`. Empty if usual, and None if sparse."""
    if tensor.layout != torch.strided:
        return None
    if tensor.is_contiguous():
        return ()
    return tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _present(name: str) -> str:
    """The device with this name, or the CPU if this machine has none."""
    if name == "cpu":
        return name
    device = torch.device(name)
    count = torch.get_device_module(device.type).device_count()
    return name if (device.index or 0) < count else "cpu"
