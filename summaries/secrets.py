"""Takes the secrets out of settings, before they are printed or written down."""

import re
from collections.abc import Mapping
from typing import Any

from summaries.masking import MASK, mask_urls

# These go by the last words of a name, so `max_tokens`, `key_dim` and `secret_size` are none.
_SECRET_NAME = re.compile(
    r"""(?:^|\ )(?:\w*password|passwd|pass\ ?phrase|pwd|secrets?|credentials?|authorization|cookies?
        |(?:db|smtp|user|admin)\ pass|webhook(?:\ url)?|connection\ string|dsn|access\ key\ id
        |(?:api|access|account|app|auth|bearer|bot|encryption|license|private|refresh|sas|secret
            |github|gitlab|hf|hub|huggingface|kaggle|comet|neptune|openai|slack|wandb
        )\ ?(?:key|token)s?
    )(?:\ \d+)?$""",
    re.VERBOSE,
)
# Under another name with "key" or "token", as in `pad_token` or `sort_key`, the value decides.
_DOUBTFUL_NAME = re.compile(r"(?:key|token)s?$")
_RANDOM_TEXT = re.compile(r"(?=.*[A-Z]|.*\d)\S*(?:[A-Za-z0-9]{20}|-[0-9a-f]{12})\S*")


def mask_secrets(value: Any, path: str = "") -> Any:
    """Returns settings with `***` for each password, key and token, also inside of URLs.

    Example:
        >>> mask_secrets({"wandb": {"api_key": "f00d"}, "max_tokens": 8})
        {'wandb': {'api_key': '***'}, 'max_tokens': 8}
    """
    outer, dot, inner = path.partition(".")
    if dot:  # Hparams join nested names with dots, and any part may be the secret's name.
        nested = mask_secrets({inner: value}, outer)
        return MASK if nested is MASK else nested[inner]
    words = " ".join(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower()))
    is_named = _SECRET_NAME.search(words) or path.rpartition("/")[2].lower() in ("token", "auth")
    is_count = isinstance(value, int | float) and not words.endswith("password")
    if is_named and not (is_count or isinstance(value, bool)):
        return MASK
    if isinstance(value, Mapping):
        return {key: mask_secrets(part, f"{path}/{key}") for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mask_secrets(part, path) for part in value)
    if not isinstance(value, str):
        return value
    is_secret = _DOUBTFUL_NAME.search(words) and _RANDOM_TEXT.fullmatch(value)
    return MASK if is_secret else mask_urls(value)
