"""The import rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(pattern):
    """(file, dotted name) for each import in the files that match, at any depth."""
    for path in ROOT.glob(pattern):
        file = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("summaries/**/*.py", "checkpointing|trainers"),
        ("summaries/encoders/*.py", r"summaries\.(writer|recorder|log|sinks|folders)"),
        ("checkpointing/**/*.py", "summaries|trainers"),
        ("trainers/*.py", r"trainers\.(models|datasets|cli|benchmark)"),
        (
            "trainers/datasets/*.py",
            r"tensorflow|keras|summaries|checkpointing|trainers\.(?!datasets)\w+",
        ),
        ("trainers/models/*.py", r"trainers\.cli"),
    ],
)
def test_imports_go_one_way(files, forbidden):
    found = list(imports(files))

    assert found
    assert [pair for pair in found if re.match(rf"({forbidden})\b", pair[1])] == []


def test_private_modules_are_imported_in_one_file_a_package():
    found = [
        pair
        for name in ("summaries", "checkpointing", "trainers")
        for pair in imports(f"{name}/**/*.py")
    ]
    private = {file for file, name in found if re.match(r"tensorflow\.python|keras\.src", name)}

    assert private <= {"checkpointing/private.py", "trainers/tf_internals.py"}


UNCHANGED = """
import logging, os, random, signal, warnings, keras, numpy, tensorflow as tf
def settings():
    return (
        dict(os.environ), random.getstate(), numpy.random.get_state()[1].tolist(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        warnings.formatwarning, logging.root.handlers[:], tf.get_logger().level,
        tf.config.optimizer.get_experimental_options(), tf.compat.v1.random.get_seed(1),
    )
before = settings()
from summaries import *; from checkpointing import *; from trainers import *
import trainers.cli, trainers.testing
assert settings() == before
tf.config.threading.set_intra_op_parallelism_threads(1)  # Raises once TensorFlow has started.
"""


def test_importing_changes_no_global_setting():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)
