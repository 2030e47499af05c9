"""Precision and recall at evenly spaced thresholds."""

from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic


def pr_curve(
    tag: str, labels: Any, predictions: Any, thresholds: int, weights: Any
) -> list[Summary.Value]:
    from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData

    thresholds = basic.count("thresholds", thresholds, least=2)
    truth, scores = tensors.to_numbers(labels).ravel(), tensors.to_numbers(predictions).ravel()
    weight = np.ones(1) if weights is None else tensors.to_numbers(weights).astype(float).ravel()
    if scores.size != truth.size or weight.size not in (1, truth.size):
        raise ValueError(
            "expected one prediction and one weight for each label, got "
            f"{truth.size} labels, {scores.size} predictions and {weight.size} weights"
        )
    if (odd := truth[(truth != 0) & (truth != 1)]).size:
        raise ValueError(f"expected labels of 0 or 1, got {odd[0]}; log each class by itself")
    if (odd := scores[~((scores >= 0) & (scores <= 1))]).size:
        raise ValueError(f"expected predictions from 0 to 1, got {odd[0]}; apply a sigmoid first")

    bins = np.floor(scores.astype(float) * (thresholds - 1)).astype(np.intp)
    true, false = (  # the positives at each threshold
        np.bincount(bins, weight * (truth == label), thresholds)[::-1].cumsum()[::-1]
        for label in (1, 0)
    )
    precision, recall = true / np.maximum(true + false, 1e-7), true / max(true[0], 1e-7)
    rows = np.array([true, false, false[0] - false, true[0] - true, precision, recall], np.float32)
    content = PrCurvePluginData(num_thresholds=thresholds).SerializeToString()
    return [basic.plugin_value(tag, "pr_curves", rows, content)]
