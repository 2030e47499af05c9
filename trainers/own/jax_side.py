"""JAX's part of a loop of the user's own. Its randomness and its optimizers are plain values."""

import inspect
import sys
from collections.abc import Collection, Iterator
from typing import Any

import jax

from checkpointing.internal import Entry, Inventory
from trainers.own.side import Side, attribute
from trainers.watch.code import package_of
from trainers.watch.description import Parts
from trainers.watch.places import Place


class JaxSide(Side):
    def environment(self) -> dict[str, Any]:
        return {"jax": jax.__version__, "jax devices": [x.device_kind for x in jax.local_devices()]}

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return str(jax.random.key_data(value))
        if inspect.isfunction(value) and package_of(value.__globals__.get("__name__")) == "optax":
            settings = inspect.getclosurevars(value).nonlocals  # Such as the rate.
            return Parts(value.__name__, {f".{name}": x for name, x in settings.items()})
        return None

    def is_described(self, key: str, inventory: Inventory) -> bool:
        return isinstance(inventory.objects.get(key), Entry)

    def attributes(self, inventory: Inventory) -> Iterator[Place]:
        """`model.eval()` sets some in Flax NNX."""
        nnx = sys.modules.get("flax.nnx")
        entries = {k: x.state_dict() for k, x in inventory.objects.items() if isinstance(x, Entry)}
        for key, model in entries.items():
            for path, module in (
                nnx.iter_modules(model) if nnx and isinstance(model, nnx.Module) else ()
            ):
                plain = (name for name, x in vars(module).items() if isinstance(x, int | float))
                yield from (attribute("/".join(map(str, (key, *path))), module, x) for x in plain)


SIDE = JaxSide
