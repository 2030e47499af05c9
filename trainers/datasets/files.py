"""Finds, decompresses and decodes files, so that the format modules see only clean lines."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_START = 1 << 24
LONGEST_LINE = 1 << 24  # in characters


def fault(path: Path, cause: str, line: int | None = None) -> ValueError:
    """Returns the error for a file's content, in the `path:line: cause` form of compilers."""
    return ValueError(f"{path}: {cause}" if line is None else f"{path}:{line}: {cause}")


def quote(text: str) -> str:
    """Returns a piece of a file, fit to stand in a one-line message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, decompressed if its content is gzip, bzip2 or xz, whatever its name says."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: this is a folder; name one file in it.")
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file; check the path.")
    with path.open("rb") as file:
        start = file.peek(10)
        if start.startswith(b"PK\x03\x04"):
            raise fault(path, "this is a zip archive or a workbook; unpack it, or save it as CSV.")
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, start):
                try:
                    with decompress(file) as stream:
                        yield stream
                except EOFError:
                    raise fault(path, "the compressed data is cut short; fetch it again.") from None
                except (OSError, lzma.LZMAError, zlib.error) as error:
                    cause = f"the compressed data is damaged ({error}); fetch it again."
                    raise fault(path, cause) from None
                return
        yield file


def is_larger(path: Path, most: int) -> bool:
    """Whether a file has more bytes than `most`, once decompressed. None of them are kept."""
    with open_bytes(path) as stream:
        while most >= 0 and (piece := stream.read(1 << 20)):
            most -= len(piece)
    return most < 0


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank, without its line end."""
    with open_bytes(path) as stream:
        # Word vectors come in gigabytes, so the encoding is told from the start of the file.
        buffered = io.BufferedReader(stream, _START)  # type: ignore[type-var]
        start = buffered.peek()
        start = start if len(start) < _START else start.rpartition(b"\n")[0]
        matches = charset_normalizer.from_bytes(start, threshold=math.inf, cp_isolation=_ENCODINGS)
        # They are ranked by how much they look like prose, which says little of a table.
        match = max(matches, key=lambda m: m.encoding == "utf_8" and 0 not in start, default=None)
        try:
            with io.TextIOWrapper(buffered, match.encoding if match else "utf_8") as text:
                for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                    if "\0" in line:
                        cause = "this is binary data, or not whole UTF-16; name a text file."
                        raise fault(path, cause, number)
                    if len(line) > LONGEST_LINE and line[-1] != "\n":
                        cause = f"this line is over the limit of {LONGEST_LINE:,} characters"
                        raise fault(path, f"{cause}; put each record on a line of its own.", number)
                    # Files that were joined have byte-order marks inside, and DOS ends with Ctrl-Z.
                    line = line.strip("\ufeff\x1a\n")
                    if line and not line.isspace():
                        yield number, compose(line)
        except UnicodeError:
            cause = "this is not whole UTF-16, UTF-8 or Windows-1252 text; save it as UTF-8."
            raise fault(path, cause) from None


def compose(text: str) -> str:
    """Joins letters and their accents, which macOS keeps apart, so that equal text is equal."""
    return unicodedata.normalize("NFC", text)


def find(folder: Path, pattern: str, example: str, prefer: Sequence[str] = ()) -> Path:
    """Returns the one file whose name ends in `pattern`, in `folder` or up to two levels below it.

    Args:
        folder: Where to look. Unpacked archives often put their files in a folder of their own.
        pattern: A regular expression, for the lower-case name less any `.gz`, `.bz2` or `.xz`.
        example: A name that would match, for the error.
        prefer: Suffixes of formats that hold the same data, the best first. A file that is there
            in several of them, or both plain and compressed, counts as one.
    """
    if folder.is_file():
        raise NotADirectoryError(f"{folder}: this is a file; name the folder that has {example}.")
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: there is no such folder; check the path.")
    for depth in ("*", "*/*", "*/*/*"):
        matches = [
            path
            for path in sorted(folder.glob(depth))
            if re.search(f"(?:{pattern})$", _without(path, _COMPRESSED).name.lower())
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
            and path.is_file()
        ]
        if len({_without(path, [*_COMPRESSED, *prefer]) for path in matches}) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in matches)
            raise fault(folder, f"several files could be {example} ({names}); keep one here.")
        if matches:
            order = [suffix for suffix in prefer if any(suffix in p.suffixes for p in matches)]
            return next(path for path in matches if not order or order[0] in path.suffixes)
    raise FileNotFoundError(f"{folder}: {example} is missing; add it, or name another folder.")


def _without(path: Path, suffixes: Sequence[str]) -> Path:
    while path.suffix.lower() in suffixes:
        path = path.with_suffix("")
    return path
