"""Loads a model that Keras has saved into a live one: all of it, or nothing.

Keras's own loader finds the weights, in a scope where it cannot change them. It passes over what
a layer keeps outside its weights, such as a vocabulary, so that is read here.
"""

import contextlib
import functools
import json
import tempfile
import textwrap
import warnings
import zipfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from checkpointing import private
from checkpointing.errors import DamagedError, mismatch
from checkpointing.format import keys
from checkpointing.state import labels, lookups, restore
from checkpointing.state.inventory import Inventory
from checkpointing.stores import Store

# The names in a `.keras` file. Whatever Keras has saved is first laid out under these.
_WEIGHTS, _SHARDS, _CONFIG = "model.weights.h5", "model.weights.json", "config.json"
_KERAS_2 = "model.h5"
_DELEGATES = keras.layers.TextVectorization  # It has the lookup layer inside it load its assets.
_REMEDY = (
    "Keras loads a file by the structure of the model, so build the model that was saved, or name "
    "each layer that differs in `skip`, by a key such as model/layers/2."
)


def is_model(part: object) -> bool:
    return isinstance(part, keras.Layer)


def load(
    store: Store, name: str | None, live: Inventory, key: str, skip: list[str], where: str
) -> list[str]:
    """Loads the file `name` into the model at `key`, and returns the keys that were set."""
    model = live.parts[key]
    if not model.built:
        remedy = "Call its build(input_shape), or call it on one batch, before loading."
        raise mismatch(where, [(key, "not built yet")], remedy)
    layers = {k: part for k, part in live.parts.items() if isinstance(part, keras.Layer)}
    wanted = {k: layer for k, layer in layers.items() if not keys.under(k, skip)}
    needed = {k: w for w in model.weights if not keys.under(k := str(live.key_of(w)), skip)}
    scope = keras.StatelessScope()

    def unread() -> list[tuple[str, str]]:
        absent = [k for k, weight in needed.items() if scope.get_current_value(weight) is None]
        return [(k, "not in the file, or of another shape") for k in absent]

    with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local, contextlib.ExitStack() as undo:
        _unpack(store, name, folder := Path(local), where)
        # The scope shields neither attributes nor the plain variable of a TF-IDF layer.
        for layer in layers.values():
            undo.callback(vars(layer).update, dict(vars(layer)))
            undo.callback(vars(layer).clear)  # which runs first
            if hasattr(idf := vars(layer).get("idf_weights"), "assign"):
                undo.callback(idf.assign, idf.numpy())
        try:
            _read_weights(folder, live, model, skip, scope)
            paths = _paths_in_file(model, wanted, live)
            names = _names_in_file(folder, paths)
            tables = list(_load_assets(folder, live, paths, names))
        except OSError as error:
            raise DamagedError(f"{where} is damaged, or is no Keras file: {error}") from error
        except (ValueError, KeyError, RuntimeError) as error:
            problems = unread() or [(key, textwrap.shorten(str(error), 600))]
            raise mismatch(where, problems, _REMEDY) from error
        if problems := unread() or _swapped(wanted, names):
            raise mismatch(where, problems, _REMEDY)
        values = {
            k: keras.ops.convert_to_numpy(scope.get_current_value(w)) for k, w in needed.items()
        }
        restore.put(live, {k: k for k in needed}, {}, values)
        undo.pop_all()
    idf_keys = [f"{k}/idf_weights" for k in wanted if keys.under(k, [key])]
    return [*needed, *tables, *filter(live.variables.__contains__, idf_keys)]


def _unpack(store: Store, name: str | None, folder: Path, where: str) -> None:
    """Lays out the file `name` in an empty local folder. With None, `store` is a saved model."""
    for entry in {_WEIGHTS, _CONFIG, "assets"}.intersection(() if name else store.names()):
        _fetch_tree(store, entry, folder / entry)
    if (folder / _WEIGHTS).exists():
        return
    file = folder / "file"
    store.fetch(name := name or _SHARDS, file)
    try:
        if name.endswith(".json"):
            index = json.loads(file.rename(folder / name).read_bytes())
            for shards in index["weight_map"].values():
                for shard in [shards] if isinstance(shards, str) else shards:
                    if not (target := folder / Path(shard).name).exists():
                        store.fetch(target.name, target)
        elif h5py.is_hdf5(file):  # Keras 2 wrote its own layout under any suffix, also .keras.
            with h5py.File(file) as contents:
                is_old = "layer_names" in contents.attrs or "model_weights" in contents
            file.rename(folder / (_KERAS_2 if is_old else _WEIGHTS))
        else:
            with zipfile.ZipFile(file.resolve()) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
                if unpacked > max(100 * file.stat().st_size, 64 << 20):
                    raise ValueError(f"it would unpack to {unpacked:,} bytes")
                file.unlink()  # A member of that name must not be written through the link.
                archive.extractall(folder)
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{where} is damaged, or is no Keras file: {error}") from error


def _read_weights(
    folder: Path, live: Inventory, model: keras.Layer, skip: list[str], scope: keras.StatelessScope
) -> None:
    """Puts the values that the file has for the model's weights into `scope`."""
    path, options = folder / _KERAS_2, dict[str, Any](skip_mismatch=True)
    if not path.exists():
        path = next(folder.glob("*.weights.json"), folder / _WEIGHTS)
        # To look into an optimizer Keras makes a variable, which the scope forbids.
        passed_over = [
            part
            for key, part in live.parts.items()
            if isinstance(part, keras.Optimizer) or keys.under(key, skip)
        ]
        options = {"skip_mismatch": bool(skip), "objects_to_skip": passed_over}
    with warnings.catch_warnings(action="ignore"), scope:
        keras.saving.load_weights(model, str(path), **options)
    for part in live.parts.values():  # These have made copies of values that may be skipped.
        if isinstance(part, keras.layers.Normalization) and part.built:
            part.finalize_state()


def _swapped(layers: dict[str, keras.Layer], names: dict[str, str]) -> list[tuple[str, str]]:
    """The named layers that have traded places, and so would get each other's weights."""
    moved = [k for k in names if labels.given_name(layers[k]) not in ("", names[k])]
    while True:  # What is left in the end forms cycles. The others were merely renamed.
        now = {layers[key].name for key in moved}
        if (left := [key for key in moved if names[key] in now]) == moved:
            return [(key, f"saved from {names[key]!r}, now {layers[key].name!r}") for key in moved]
        moved = left


def _load_assets(
    folder: Path, live: Inventory, paths: dict[str, str], names: dict[str, str]
) -> Iterator[str]:
    """Gives layers what the file has for them beside weights, and yields the keys of tables."""
    if not (folder / _CONFIG).exists():
        return
    configs = _configs_by_name(folder)
    for key, path in paths.items():
        layer, assets = live.parts[key], folder / "assets" / path
        tables = lookups.tables(layer)
        if not tables and assets.is_dir() and hasattr(layer, "load_assets"):
            layer.load_assets(str(assets))
        for name in tables:
            entries: Any
            if (text := assets / f"{name}.txt").exists():
                entries = text.read_bytes().decode().split("\n")
            else:  # Keras keeps bins, and a vocabulary that was an argument, in the layer's config.
                candidates = configs.get(names.get(key), [])
                entries = candidates[0].get(name) if len(candidates) == 1 else None
                entries = keras.saving.deserialize_keras_object(entries)
            if entries is not None and not isinstance(entries, str):  # A string is a path.
                _set_table(layer, live.objects[f"{key}/{name}"], entries)
                yield f"{key}/{name}"


def _set_table(layer: keras.Layer, table: Any, entries: Any) -> None:
    """Gives a layer its bins or tokens. As in a restore, it refuses them if it has others."""
    had_entries = bool(table.state_dict())
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = list(entries)
    else:
        idf = {name: value for name, value in vars(layer).items() if name.startswith("idf_weights")}
        tokens = list(map(str if layer.vocabulary_dtype == "string" else int, entries))
        layer.set_vocabulary(
            tokens, np.ones(len(tokens)) if layer.output_mode == "tf_idf" else None
        )
        vars(layer).update(idf)  # These were loaded with the weights.
    if had_entries:
        table.load_state_dict(table.state_dict())


def _paths_in_file(model: keras.Layer, wanted: Container[str], live: Inventory) -> dict[str, str]:
    """The path that Keras gives each wanted layer in a file, by the layer's key."""
    paths: dict[str, str] = {}
    with contextlib.ExitStack() as patches:
        for key, part in live.parts.items():
            if isinstance(part, keras.Layer) and not isinstance(part, _DELEGATES):
                vars(part)["load_assets"] = functools.partial(paths.setdefault, key)
                patches.callback(vars(part).pop, "load_assets")
        private.call_load_assets_with_paths(model)
    return {key: path for key, path in paths.items() if key in wanted}


def _configs_by_name(folder: Path) -> dict[str | None, list[dict[str, Any]]]:
    """The configs of the saved layers. Only within one model are their names unique."""
    configs: dict[str | None, list[dict[str, Any]]] = {}

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if "class_name" in node and isinstance(config := node.get("config"), dict):
            namesakes = configs.setdefault(str(config.get("name")), [])
            namesakes += [config] if config not in namesakes else []
        return node

    json.loads((folder / _CONFIG).read_bytes(), object_hook=note)
    return configs


def _names_in_file(folder: Path, paths: dict[str, str]) -> dict[str, str]:
    """The name that each layer was saved with, by its key. Early versions of Keras 3 omit it."""
    if not (folder / _WEIGHTS).exists():
        return {}
    with h5py.File(folder / _WEIGHTS) as file:
        groups = {key: file.get(f"{path}/vars") for key, path in paths.items()}
        return {
            k: g.attrs["name"] for k, g in groups.items() if g is not None and "name" in g.attrs
        }


def _fetch_tree(store: Store, name: str, target: Path) -> None:
    if store.is_local or not (entries := store.below(name).names()):
        store.fetch(name, target)
        return
    target.mkdir()
    for entry in entries:
        _fetch_tree(store.below(name), entry, target / entry)
