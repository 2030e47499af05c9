"""Takes the secrets out of URLs, before they are printed or written down."""

import re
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


def _masked_login(match: re.Match[str]) -> str:
    user, _, password = match["login"].partition(":")
    if password not in ("", "x-oauth-basic"):  # GitHub's stand-in, beside a token
        return f"{match['scheme']}://{user}:{MASK}@"
    return match[0] if _NAMED_LOGINS.fullmatch(match["scheme"]) else f"{match['scheme']}://{MASK}@"
