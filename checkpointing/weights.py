"""Picks a model's weights out of a checkpoint, to export or to average them."""

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from checkpointing import catalog, saved
from checkpointing.compare import widen
from checkpointing.errors import CheckpointError, MismatchError, failing
from checkpointing.format import bundle, dtypes, flat, keys
from checkpointing.keep import Keep
from checkpointing.saved import Saved
from checkpointing.saver import Saver
from checkpointing.stores import Location, open_store

_AVERAGE = "/model_variables_moving_average/"
_CONFIG = "config.json"
_COMPILED_METRICS = "trainer/metrics"  # where `fit` lists their variables, which so have no role
# What a checkpoint that records no roles calls its optimizers, metrics and random state.
# TensorFlow keeps what is no variable, such as an iterator or a lookup table, under .ATTRIBUTES.
_LOOKS_AUXILIARY = re.compile(
    r"\.OPTIMIZER_SLOT|\.ATTRIBUTES|(^|/)(optimizer|keras_api|save_counter|seed_generator|rng)(/|$)"
)


def export(
    source: Location,
    output: Location,
    step: catalog.Step = None,
    *,
    only: str | Iterable[str] | None = None,
    ema: bool = False,
) -> list[str]:
    """Writes a checkpoint's weights into one file, which `warm_start` reads back.

    Optimizers, metrics and random state are left out. So is the state of other objects than
    PyTorch's modules, arrays and pytrees, unless `only` names it.

    Args:
        source: Whatever `Checkpoint.open` takes.
        output: A path or URL that ends in `.safetensors` or `.npz`. It is replaced in one step.
        step: A number or "best". By default the newest.
        only: Key prefixes. By default all weights are written.
        ema: Write the moving average that a Keras optimizer kept of each weight that has one.

    Returns:
        The names in the file.
    """
    parent, slash, file = os.fspath(output).rpartition("/")
    if (suffix := os.path.splitext(file)[1]) not in flat.SUFFIXES:
        raise ValueError(
            f"Cannot export to {output}: give a file that ends in .safetensors or .npz."
        )
    prefixes = None if only is None else keys.prefixes(only)

    @catalog.despite_pruning
    def write() -> list[str]:
        checkpoint = saved.find(source, step)
        sources = _exported(checkpoint, prefixes, ema)
        specs = {name: checkpoint.specs[key] for name, key in sources.items()}
        take = checkpoint.stream(sources[name] for name in flat.aligned_order(specs))
        parts = flat.serialize(suffix, specs, lambda name: take(sources[name]))
        with failing(f"Cannot write {output}"):
            open_store(parent + slash or ".").publish(file, parts)
        return list(sources)

    return write()


def _exported(checkpoint: Saved, only: list[str] | None, ema: bool) -> dict[str, str]:
    """The keys of the weights to export, by their names in the file."""
    chosen = weight_keys(checkpoint, objects=only is not None)
    if only is not None:
        for prefix in only:
            if not _below(chosen, [prefix], checkpoint):
                raise CheckpointError(
                    f"{checkpoint.where} has no weights under {prefix!r}. "
                    "`stepkeeper checkpoints show` lists its keys."
                )
        chosen = _below(chosen, only, checkpoint)
    if not chosen:
        raise CheckpointError(
            f"{checkpoint.where} has no weights. Name what to export with only=[...] (--only)."
        )
    averaged = averages(checkpoint, chosen) if ema else {}
    return {keys.flat(key): averaged.get(key, key) for key in chosen}


def average(source: Location, output: Location, steps: Sequence[int]) -> None:
    """Saves the mean of the floating-point weights of several checkpoints as a new one.

    The rest, which includes optimizers, comes from the last of them, and so does its step. A run's
    `config.json` is copied too, so that the command can evaluate the result.

    Args:
        source: A run's folder or a folder of checkpoints.
        output: A new folder.
        steps: Which checkpoints to average.
    """
    if not steps:
        raise ValueError("steps is empty: name the checkpoints to average.")
    *earlier, last = sorted(set(steps))
    newest = saved.find(source, last)
    if not newest.is_ours:
        raise CheckpointError(f"{source} holds stock checkpoints; only ours can be averaged.")
    store = open_store(output)
    with failing(f"Cannot save into {store}"):
        if catalog.find_checkpoints(store).steps():
            raise CheckpointError(f"{store} already holds checkpoints; give a new folder.")

    specs = {key: spec for key in weight_keys(newest) if _is_inexact(spec := newest.specs[key])}
    others = [saved.find(source, step) for step in earlier]
    for step, other in zip(earlier, others, strict=True):
        if odd := [key for key in specs if other.specs.get(key) != specs[key]]:
            raise MismatchError(f"Steps {step} and {last} of {source} differ in {odd[0]}.", odd)
    # Further replicas' copies are not averaged, so they must not outlive the first.
    kept = [
        key for key in newest.specs if key in specs or key.partition(keys.REPLICA)[0] not in specs
    ]
    streams = [*(other.stream(specs) for other in others), newest.stream(kept)]

    def make(key: str) -> np.ndarray:
        if key not in specs:
            return streams[-1](key)
        total = widen(streams[0](key))
        for take in streams[1:]:
            np.add(total, take(key), out=total, dtype=total.dtype)
        total /= len(streams)
        return total.astype(dtypes.to_numpy(specs[key].dtype))

    tensors = {k: bundle.Deferred(newest.specs[k], functools.partial(make, k)) for k in kept}
    graph = np.array(newest.object_graph(), object)
    tensors[bundle.OBJECT_GRAPH] = bundle.Deferred(dtypes.spec_of(graph), lambda: graph)

    manifest = dataclasses.replace(newest.manifest, time=time.time(), metrics={}, ranking=None)
    with failing(f"Cannot save into {store}"), contextlib.closing(Saver(store, Keep())) as saver:
        saver.check(last)
        for run in (source, os.fspath(source).rstrip("/").removesuffix("checkpoints") or "."):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                store.write(_CONFIG, open_store(run).read(_CONFIG), durable=True)
        saver.commit(manifest, tensors)
        saver.prune()


def weight_keys(checkpoint: Saved, objects: bool = False) -> list[str]:
    """The keys of the tensors that are weights. With `objects`, those of any object count."""
    manifest = checkpoint.manifest
    auxiliary = {key for key, role in manifest.roles.items() if role != "weights"}
    auxiliary.update(manifest.optimizers, [_COMPILED_METRICS])
    weights = []
    for key, spec in checkpoint.specs.items():
        owner, segments = keys.owner(key), key.split("/")
        ancestors = ("/".join(segments[:end]) for end in range(1, len(segments) + 1))
        if keys.REPLICA in key or not auxiliary.isdisjoint(ancestors):
            continue
        if spec.dtype == "variant" or (not manifest.roles and _LOOKS_AUXILIARY.search(key)):
            continue
        if owner == key or objects or owner in manifest.roles:
            weights.append(key)
    return weights


def averages(checkpoint: Saved, weights: Iterable[str]) -> dict[str, str]:
    """For each of `weights` that an optimizer has kept a moving average of, the key of that."""
    wanted, optimizers = set(weights), {}
    for key in checkpoint.specs:
        optimizer, _, weight = key.partition(_AVERAGE)
        if weight in wanted:
            optimizers[weight] = optimizer
    if not optimizers:
        raise CheckpointError(
            f"{checkpoint.where} holds no moving average of these weights. It has one only if they "
            "were trained by a Keras optimizer with use_ema=True."
        )
    # Until its first update, an optimizer's average is zero and the weight is its own average.
    counts = checkpoint.read({f"{optimizer}/iterations" for optimizer in optimizers.values()})
    return {w: f"{o}{_AVERAGE}{w}" for w, o in optimizers.items() if counts[f"{o}/iterations"]}


def _below(names: list[str], prefixes: list[str], checkpoint: Saved) -> list[str]:
    roots = keys.reachable(map(keys.flat, prefixes), checkpoint.manifest.aliases)
    return [key for key in names if keys.under_name(keys.flat(key), roots)]


def _is_inexact(spec: dtypes.Spec) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ml_dtypes.finfo(dtypes.to_numpy(spec.dtype)))
    return False
