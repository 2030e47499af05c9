"""What `DistributedDataParallel` remembers outside its `state_dict`. This takes private names.

It adds gradients up in buckets, which it lays out anew after its first backward pass. With three
ranks or more, the order of a sum depends on the place in the bucket. A restarted process would so
round its first step otherwise than the unbroken run, unless it gets the layout back.
"""

import contextlib
import datetime
import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from trainers.errors import TrainingError

SWITCHES = ("training", "require_forward_param_sync")
"""The attributes that a restart must get back. The others describe the process's own reducer."""

# Under `gradient_as_bucket_view`, the place of each gradient in its bucket, by its number.
_views = weakref.WeakKeyDictionary[Any, dict[int, Any]]()


def timeout() -> datetime.timedelta | None:
    """How long the script lets its ranks wait for each other."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(x), "options", None) for x in world._device_types)
    return max((each._timeout for each in options if each), default=None)


def is_in_use() -> bool:
    """Whether this process has made a model or a sampler for training with other ranks."""
    return bool(_instances(DistributedDataParallel, DistributedSampler))


def wrappers(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Those around any of some tensors, each by the key of its first.

    A state may list only the model inside, so this looks through all objects, which takes a while.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    keys, found = {id(tensor): key for key, tensor in tensors.items()}, {}
    for wrapper in (x for x in _instances(DistributedDataParallel) if "reducer" in vars(x)):
        if key := next((keys[id(x)] for x in wrapper.parameters() if id(x) in keys), None):
            found[key] = wrapper
    return dict(sorted(found.items()))


def refuse_hook_state(wrapper: Any) -> None:
    """PowerSGD and local SGD count their steps, in an object that has no `state_dict`."""
    for _, state in wrapper._comm_hooks if wrapper.process_group.size() > 1 else ():
        if type(state).__module__.startswith("torch.") and hasattr(state, "iter"):
            raise TrainingError(
                f"The model's communication hook keeps a {type(state).__name__}, which a restart "
                "would lose.",
                "Use a hook without state, such as fp16_compress_hook.",
            )


def describe_buckets(wrapper: Any) -> dict[str, list[int]]:
    """The parameters' numbers in the buckets' order, and those whose gradients lie in a bucket."""
    if not _order_matters(wrapper):
        return {}
    order, parameters = [], _parameters(wrapper)
    if _can_replay(wrapper) and (_settle(wrapper) or wrapper.find_unused_parameters):
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        order = [numbers[id(x)] for bucket in buckets for x in bucket.parameters()]
    return {"order": order, "views": _note_views(wrapper)}


def fix_layout(wrapper: Any) -> None:
    """Where `set_layout` cannot work, lays the buckets out by the parameters, at every start."""
    if _order_matters(wrapper) and not _can_replay(wrapper) and not _settle(wrapper):
        with _stand_in_gradients(wrapper):
            wrapper.reducer._push_all_rebuilt_params()
            _settle(wrapper)


def set_layout(wrapper: Any, order: list[int]) -> None:
    """Shows the reducer a backward pass in which the gradients arrive in that order."""
    parameters, reducer = _parameters(wrapper), wrapper.reducer
    fits = len(order) == len(parameters) and _order_matters(wrapper) and _can_replay(wrapper)
    if not fits or _settle(wrapper):
        return

    def arrive(_: Any) -> None:
        for number in order:
            reducer._autograd_hook(number)

    with _stand_in_gradients(wrapper), torch.enable_grad():
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([x.view_as(x) for x in parameters])  # None is unused.
        root = torch.zeros((), device=parameters[0].device, requires_grad=True)
        root.register_hook(arrive)  # The reducer finishes its work at the end of a backward pass.
        root.backward()
        _settle(wrapper)


def put_in_buckets(wrapper: Any, numbers: list[int]) -> None:
    """Moves restored gradients into their buckets, where they are divided with other rounding."""
    parameters, views = _parameters(wrapper), _views.get(wrapper, {})
    for number in views.keys() & numbers:
        parameter, view = parameters[number], views[number]
        parameter.grad = view.zero_() if parameter.grad is None else view.copy_(parameter.grad)


@contextlib.contextmanager
def _stand_in_gradients(wrapper: Any) -> Iterator[None]:
    parameters, are_sparse = wrapper._build_params_for_reducer()
    gradients = [parameter.grad for parameter in parameters]
    for parameter, is_sparse in zip(parameters, are_sparse, strict=True):
        parameter.grad = None if is_sparse else torch.zeros_like(parameter)
    yield
    _note_views(wrapper)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _note_views(wrapper: Any) -> list[int]:
    gradients = (x.grad for x in _parameters(wrapper) if wrapper.gradient_as_bucket_view)
    views = {number: x for number, x in enumerate(gradients) if x is not None and x._is_view()}
    _views.setdefault(wrapper, {}).update(views)
    return list(views)


def _parameters(wrapper: Any) -> list[Any]:
    return wrapper._build_params_for_reducer()[0]


def _settle(wrapper: Any) -> bool:
    """Does now what the next forward pass would. Returns whether the layout is final."""
    wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
    return wrapper._has_rebuilt_buckets


def _order_matters(wrapper: Any) -> bool:
    return wrapper.process_group.size() > 2


def _can_replay(wrapper: Any) -> bool:
    """A static graph learns from its first backward pass, and sparse gradients cannot be faked."""
    return not (wrapper.static_graph or any(wrapper._build_params_for_reducer()[1]))


def _instances(*classes: type) -> list[Any]:
    objects = gc.get_objects()
    kinds = {kind for kind in {*map(type, objects)} if any(x in kind.__mro__ for x in classes)}
    return [x for x in objects if type(x) in kinds]
