"""Saves the gradients that PyTorch has accumulated, which no `state_dict` holds."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Usage:
    """Watches optimizers' steps, to tell the gradients that have served from those that are to.

    Most loops save after a step, and drop the gradients only before their next backward pass.
    Saving those would add the size of the model to each checkpoint.

    Attributes:
        are_dropped: Whether the loop drops the gradients that a step has used. None until seen.
    """

    def __init__(self) -> None:
        self.are_dropped: bool | None = None
        self._used: dict[int, weakref.ref[torch.Tensor]] = {}  # by the id of their parameter
        self.stop = register_optimizer_step_post_hook(self._after_step).remove

    def is_spent(self, parameter: torch.Tensor) -> bool:
        """Whether a step has used its gradient, and the loop is known to drop such a one."""
        used = self._used.get(id(parameter))
        return bool(self.are_dropped and used and used() is parameter.grad)

    def _after_step(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if torch.compiler.is_compiling() or self.are_dropped is False:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if earlier := self._used.get(id(parameter)):
                    self.are_dropped = self.are_dropped is not False and earlier() is not gradient
                self._used[id(parameter)] = weakref.ref(gradient)


class Gradients:
    """The gradients of some parameters, as an object with a `state_dict`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], usage: Usage | None) -> None:
        self._parameters, self._usage = parameters, usage

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if parameter.grad is None or (self._usage and self._usage.is_spent(parameter)):
                continue
            gradient = parameter.grad.detach()
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                state[name] = [gradient.indices(), gradient.values()]
            else:  # An optimizer updates a parameter whose gradient is zero, but not one without.
                state[name] = gradient if gradient.any() else 0
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            match state.get(name):
                case None:
                    parameter.grad = None
                case [indices, values]:
                    parameter.grad = torch.sparse_coo_tensor(
                        indices, values, parameter.shape, check_invariants=True
                    ).to(parameter)
                case gradient:  # in the parameter's layout, which a fused optimizer counts on
                    parameter.grad = torch.empty_like(parameter).copy_(torch.as_tensor(gradient))
