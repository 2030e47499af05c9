"""Hyperparameters for the HParams dashboard."""

import argparse
import dataclasses
import enum
import json
import math
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.struct_pb2 import Value
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic
from summaries.masking import mask_secrets

TAG = "_hparams_/session_start_info"


def hparams(tag: str, config: Any) -> list[Summary.Value]:
    """Declares no experiment, so that TensorBoard makes its columns from all runs together."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    plain = _plain(config)
    if not isinstance(plain, dict):
        raise ValueError(f"expected a dict, dataclass or Namespace, got {tensors.describe(config)}")
    flat: dict[str, Any] = {}
    data = HParamsPluginData(session_start_info={"start_time_secs": time.time()})
    for name, value in _flatten(mask_secrets(plain)):
        if name in flat:
            raise ValueError(f"expected distinct names, got {name!r} twice")
        flat[name] = value
        data.session_start_info.hparams[name].MergeFrom(_shown(value))
    # The dashboard knows only floats, strings and booleans. The tensor keeps the real values.
    exact = np.array(json.dumps(flat), object)
    return [basic.plugin_value(tag, "hparams", exact, data.SerializeToString())]


def _plain(value: Any) -> Any:
    """Returns `value` in JSON's types."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif isinstance(value, enum.Enum):
        return value.name
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = tensors.to_array(value)
        # By way of text, so that float32's 0.1 stays 0.1.
        value = (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return [_plain(item) for item in items]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", None) or str(value)


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(value: Any) -> Value:
    if isinstance(value, bool):
        return Value(bool_value=value)
    if isinstance(value, int) and abs(value) <= 2**53:
        return Value(number_value=value)
    if isinstance(value, float) and math.isfinite(value):
        return Value(number_value=value)
    return Value(string_value=str(value))
