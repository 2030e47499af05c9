import bz2
import gzip
import lzma
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainers.datasets import files

TEXT = "café 1\n\n  \nthé 2\n"
FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT.rstrip().encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    **{name: TEXT.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
    "windows-1252": TEXT.encode("cp1252"),
    "accents apart, as on macOS": unicodedata.normalize("NFD", TEXT).encode(),
}


def read(path):
    return list(files.lines(path))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbered_lines(write, form):
    assert read(write(FORMS[form])) == [(1, "café 1"), (4, "thé 2")]


def test_a_file_longer_than_what_tells_its_encoding_is_read_whole(write, monkeypatch):
    monkeypatch.setattr(files, "_START", 103)  # Ends inside an é.
    assert {text for _, text in read(write("thé\n" * 100))} == {"thé"}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text("0123456789.,;-#e \tabéß€藍", min_size=1).filter(str.strip))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "line.txt").write_bytes(text.encode())
    assert read(path) == [(1, text)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FORMS["gzip"][:-9], "cut short"),
        (FORMS["gzip"][:-8] + bytes(8), "damaged"),
        (FORMS["utf-16"][:-1], "not whole UTF-16"),
        (b"PK\x03\x04 workbook", "zip archive"),
        (b"text\n\x00\x01", ":2: this is binary"),
    ],
)
def test_a_damaged_file_is_refused_by_name(write, refusal, content, cause):
    path = write(content)
    message = refusal(read, path)
    assert message.startswith(str(path))
    assert cause in message


def test_a_wrong_path_says_what_it_is(tmp_path, write, refusal):
    assert "is a folder" in refusal(read, tmp_path)
    assert "no such file" in refusal(read, tmp_path / "gone")
    assert "is a file" in refusal(files.find, write(""), "a", "a")
    assert "no such folder" in refusal(files.find, tmp_path / "gone", "a", "a")


def test_find_descends_and_counts_compressed_copies_once(tmp_path, write):
    for name in ["set/raw/Train.txt.gz", "set/raw/._train.txt", ".hidden/train.txt"]:
        write("", name)
    plain = write("", "set/raw/Train.txt")
    assert files.find(tmp_path, r"train\.txt", "train.txt") == plain


def test_find_does_not_choose_between_two_data_sets(tmp_path, write, refusal):
    write("", "a.train.txt")
    write("", "b.train.txt")
    message = refusal(files.find, tmp_path, r"train\.txt", "train.txt")
    assert "a.train.txt, b.train.txt" in message


def test_no_reader_imports_tensorflow():
    modules = "colors, corpus, download, glove, idx, pictures, snli, table"
    code = f"import sys; from trainers.datasets import {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "trainers.datasets.idx" in loaded
    assert not {"tensorflow", "keras"} & set(loaded)
