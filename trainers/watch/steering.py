"""Tells the hooks and callbacks that can change the training from those that only report."""

import collections
import re
from collections.abc import Collection, Iterable
from typing import Any

from trainers.watch.code import effects
from trainers.watch.places import find

_STEERING_CALL = re.compile(
    r"(.*\.(assign\w*|scatter_\w+|set_(weights|value|epoch)|load_(weights|state_dict)|compile"
    r"|apply_gradients|train_on_batch|reset_states)|(?!.*(prof|time|watch))\w*\.stop"
    r"|.*(model|layer).*\.reset_state)\(\)"
)
_ALWAYS_READ = {"stop_training", "trainable", "learning_rate", "lr"}


def steers(functions: Iterable[Any], read: Collection[str], is_shared: bool = False) -> bool:
    """Whether some code assigns a variable, stops the run, or sets a value that training reads.

    Args:
        read: The names of the values that the step, the model and the data use.
        is_shared: They may use the object whose methods these are, so its own attributes count.
    """
    codes = {code for place in find(*functions) for code in place.code}
    codes |= {f.__code__ for f in functions if hasattr(f, "__code__")}
    for path in set().union(*map(effects, codes)):
        owner, _, name = path.rpartition(".")
        is_read = name in _ALWAYS_READ or name in read
        if _STEERING_CALL.fullmatch(path) or (is_read and (is_shared or owner != "self")):
            return True
    return False


def by_name(callables: Iterable[Any]) -> dict[str, Any]:
    """By their own name or that of their class, so that others can come and go between restarts."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for each in callables:
        seen[name := getattr(each, "__name__", type(each).__name__)] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = each
    return named
