"""Loads a PyTorch module all or not at all, without a second copy of its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from checkpointing.format.decoding import Decoder
from checkpointing.format.encoding import Encoder
from checkpointing.state import frameworks
from checkpointing.state.torch import make

_LARGE = 4096  # numbers


class Loading:
    """A rehearsal loads all but the large tensors that fit, which leave a module nothing to refuse.

    So only the rest is copied for `undo`.
    """

    def __init__(self, module: Any, document: Any, arrays: Mapping[str, np.ndarray]) -> None:
        self._module, self._arrays = module, arrays
        live, items = module.state_dict(), document.get("$typed", document)
        self._large = {
            name: items[name] for name, x in live.items() if self._fits(x, items.get(name))
        }
        items = items | {name: {"$part": None} for name in self._large}
        self._document = document | {"$typed": items} if "$typed" in document else items
        self._copies: dict[str, np.ndarray] = {}
        left_out = {id(live[name]) for name in self._large}
        self._before = Encoder(self._copies, frameworks.in_use(), parts=left_out).encode(live, "")

    def rehearse(self) -> None:
        self._load(self._document, self._arrays, self._module.state_dict())

    def undo(self) -> None:
        self._load(self._before, self._copies, self._module.state_dict())

    def finish(self) -> None:
        """It loads again, since the module may derive something from its weights as it loads."""
        live = self._module.state_dict()
        for name, tags in self._large.items():
            live[name] = make(self._arrays[tags["$array"]], tags, live.get(name), in_place=True)
        self._load(self._document, self._arrays, live)

    def _load(self, document: Any, arrays: Mapping[str, np.ndarray], live: Any) -> None:
        decoder = Decoder(arrays, frameworks.in_use(), on_host=True)
        self._module.load_state_dict(decoder.decode(document, live))

    def _fits(self, tensor: Any, tags: Any) -> bool:
        if type(tensor) is not torch.Tensor or not isinstance(tags, dict) or "$array" not in tags:
            return False
        return tensor.numel() > _LARGE and tensor.shape == self._arrays[tags["$array"]].shape
