"""`fit` on PyTorch: Keras's own step, a batch at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch

from trainers.engine.engine import Engine
from trainers.fitting.backends import Backend
from trainers.fitting.steps import Logs, Step
from trainers.randomness import Randomness


class _Randomness(Randomness):
    def move_to(self, purpose: str, number: int) -> None:
        """Keras's `assign` would take a twentieth of a small step."""
        self._generator.state.value.copy_(torch.tensor(self._state_at(purpose, number)))


class TorchBackend(Backend):
    draws_globally = True

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        if torch.distributed.is_initialized():
            raise ValueError("On PyTorch, fit trains in one process; under torchrun, use Run.")
        self.mode = "compiled" if model.jit_compile and not model.run_eagerly else "eager"

    def environment(self, replicas: int) -> dict[str, Any]:
        gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        own = {"torch": str(torch.__version__), "threads": torch.get_num_threads()}
        return super().environment(replicas) | own | {"gpus": list(gpus)}

    def problems(self) -> Iterator[str]:
        if self.mode == "compiled":
            yield (
                "torch.compile chooses its kernels by the batches that a process has seen, so a "
                "resume may differ in the last bits. Compile the model with jit_compile=False."
            )
        if torch.cuda.is_initialized() and not torch.are_deterministic_algorithms_enabled():
            yield (
                "A GPU's kernels round differently from run to run, so no resume is exact. Call "
                "torch.use_deterministic_algorithms(True) before training."
            )

    def step(self, *, trains: bool) -> Step:
        model = self._model
        (model.make_train_function if trains else model.make_test_function)(force=True)
        function = model.train_function if trains else model.test_function
        convert = functools.partial(_as_tensor, keras.ops.convert_to_tensor(0).device)

        def call(batch: Any) -> Logs:
            if model.training != trains:
                model.train(trains)
            return function([keras.tree.map_structure(convert, batch)])

        return Step(model, model.train_step if trains else model.test_step, call)

    def engine(self, step: Step, seed: int) -> Engine:
        return Engine(step.function, _Randomness(seed))

    def rest(self) -> None:
        self._model.eval()

    def drop_scratch(self) -> None:
        """A checkpoint holds gradients, but Keras's own step starts without them."""
        if type(self._model).train_step is keras.Model.train_step:
            self._model.zero_grad()


def _as_tensor(device: torch.device, part: Any) -> Any:
    """As under Keras, a loader's tensors stay as they are."""
    if type(part) is np.ndarray and part.dtype == np.float32 and part.flags.carray:
        return torch.as_tensor(part, device=device)  # Keras does the same, far more slowly.
    return part if part is None or torch.is_tensor(part) else keras.ops.convert_to_tensor(part)


BACKEND = TorchBackend
