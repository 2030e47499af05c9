"""Charts of several curves, for the Custom Scalars dashboard."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries.encoders import basic

TAG = "custom_scalars__config__"


def layout(tag: str, categories: Mapping[str, Mapping[str, Any]]) -> list[Summary.Value]:
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

    result = Layout()
    try:
        for name, charts in categories.items():
            category = result.category.add(title=name)
            for title, curves in charts.items():
                category.chart.add(title=title, **_chart(curves))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            "expected {category: {title: chart}}, where a chart is a list of tags or patterns, "
            f"or a dict with the tags of value, lower and upper; got {categories!r:.100}"
        ) from None
    return [basic.plugin_value(tag, "custom_scalars", np.array(result.SerializeToString(), object))]


def _chart(curves: Any) -> dict[str, Any]:
    if isinstance(curves, Mapping):
        if set(curves) != {"value", "lower", "upper"}:
            raise ValueError
        return {"margin": {"series": [dict(curves)]}}
    if isinstance(curves, str | re.Pattern):
        curves = [curves]
    patterns = [c.pattern if isinstance(c, re.Pattern) else f"^{re.escape(c)}$" for c in curves]
    return {"multiline": {"tag": patterns}}
