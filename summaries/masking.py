"""Takes the secrets out of URLs and settings, before they are printed or written down."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"

_LOGIN = re.compile(
    r"""(?<![\w+.-])(?P<scheme>[\w+.-]++)://
    (?P<login>
        [^\s/"]*  # up to the last @ before the path
        # A password with a slash, a quote or a space in it. Digits after the colon are a port.
        | [^\s/:@\["]++:(?![\s:]|\d+\b)[^\n@]{0,256}
    )@""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""://[^\s?"]*+(?:\?[^\s"']*+)?""")
_SECRET_VALUE = re.compile(
    r"([?&;][\w.-]*?(?:sig|signature|token|secret|pass|password|pwd|key|credential|auth)=)[^&;#]+",
    re.IGNORECASE,
)
# In these URLs a name without a password is an account or a container. In others it is a token.
_NAMED_LOGINS = re.compile(r"(git\+)?ssh|s?ftp|smb|(web)?hdfs|az|abfss?|wasbs?", re.IGNORECASE)

# Settings go by the last words of a name, so `max_tokens`, `key_dim` and `secret_size` are none.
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


def mask_urls(text: str) -> str:
    """Returns `text` with `***` for the passwords, tokens and signatures in each of its URLs.

    Example:
        >>> mask_urls("Cannot reach sftp://ada:hunter2@lab/runs")
        'Cannot reach sftp://ada:***@lab/runs'
    """
    text = _LOGIN.sub(_masked_login, text)
    return _QUERY.sub(lambda url: _SECRET_VALUE.sub(rf"\1{MASK}", url[0]), text)


def mask_secrets_of(url: str, text: str) -> str:
    """Like `mask_urls`, and also masks the secrets of `url` where `text` has them by themselves."""
    match = re.fullmatch(re.escape(mask_urls(url)).replace(re.escape(MASK), "(.*)"), url)
    secrets = match.groups() if match else ()
    # A driver that misreads a URL quotes the piece of it that it took for a port or a path.
    pieces = {piece for s in secrets for piece in (s, unquote(s), *re.split(r"[/?#:]", s)) if piece}
    for piece in sorted(pieces, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", MASK, text)
    return mask_urls(text)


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


def _masked_login(match: re.Match[str]) -> str:
    user, _, password = match["login"].partition(":")
    if password not in ("", "x-oauth-basic"):  # GitHub's stand-in, beside a token
        return f"{match['scheme']}://{user}:{MASK}@"
    return match[0] if _NAMED_LOGINS.fullmatch(match["scheme"]) else f"{match['scheme']}://{MASK}@"
