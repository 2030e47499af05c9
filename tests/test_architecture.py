"""The import rules of docs/architecture.md."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("summaries", "checkpointing", "trainers")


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


def sources():
    for package in PACKAGES:
        for path in sorted(ROOT.glob(f"{package}/**/*.py")):
            yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_text())


ABOVE_THE_TRAINER = "models|datasets|cli|benchmark|fitting|folders"
ABOVE_ITS_PARTS = f"{ABOVE_THE_TRAINER}|trainer|replay|loop|stepper|changes|observers|evaluator"
ABOVE_ITS_PARTS += "|starter|program"
FRAMEWORKS = "tensorflow|keras|torch|jax"


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("summaries/**/*.py", "checkpointing|trainers"),
        ("summaries/encoders/*.py", r"summaries\.(writer|recorder|log|sinks|folders)"),
        ("checkpointing/**/*.py", r"summaries(?!\.(Folder|open_folder|mask_urls)$)|trainers"),
        ("trainers/[!_]*.py", rf"trainers\.(?!folders\.diff)({ABOVE_THE_TRAINER})"),  # testing.py
        ("trainers/sources/*.py", rf"trainers\.({ABOVE_ITS_PARTS}|engine|checks)"),
        (
            "trainers/engine/*.py",
            rf"summaries|trainers\.({ABOVE_ITS_PARTS}|checks|run\.(?!schedule))",
        ),
        ("trainers/changes/*.py", rf"trainers\.({ABOVE_THE_TRAINER}|trainer|loop|starter|stepper)"),
        ("trainers/run/*.py", rf"{FRAMEWORKS}|trainers\.({ABOVE_ITS_PARTS}|engine|checks)"),
        ("trainers/folders/*.py", r"tensorflow|keras|trainers\.(cli|models|trainer)"),
        ("trainers/checks/*.py", rf"trainers\.({ABOVE_ITS_PARTS})"),
        (
            "trainers/datasets/*.py",
            r"tensorflow|keras|summaries|checkpointing|trainers\.(?!datasets)\w+",
        ),
        ("trainers/models/*.py", r"trainers\.cli"),
        ("trainers/watch/*.py", rf"{FRAMEWORKS}|trainers\.(?!watch|frameworks)\w+"),
        ("trainers/watch/[!f]*.py", "gc|dis|ctypes"),  # Only frames.py knows CPython's insides.
        ("trainers/own/*.py", rf"trainers\.({ABOVE_THE_TRAINER}|trainer|loop|starter|stepper)"),
    ],
)
def test_imports_go_one_way(files, forbidden):
    found = list(imports(files))

    assert found
    assert [pair for pair in found if re.match(rf"({forbidden})\b", pair[1])] == []


def test_the_run_and_the_watch_load_no_framework():
    files = [path for name in ("run", "watch") for path in ROOT.glob(f"trainers/{name}/[!_]*.py")]
    modules = ", ".join(f"trainers.{path.parent.name}.{path.stem}" for path in files)
    code = f"import sys, {modules}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "trainers.run.run" in loaded
    assert set(FRAMEWORKS.split("|")).isdisjoint(loaded)


def test_nothing_inherits_from_the_trainer():
    classes = [n for _, tree in sources() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]

    assert [node.name for node in classes if "Trainer" in map(ast.unparse, node.bases)] == []


def test_no_imports_form_a_circle():
    def file_of(name):
        path = name.replace(".", "/")
        known = [file for file in (f"{path}.py", f"{path}/__init__.py") if (ROOT / file).exists()]
        return known[0] if known else file_of(name.rpartition(".")[0])

    order = graphlib.TopologicalSorter()
    for package in PACKAGES:
        for file, name in imports(f"{package}/**/*.py"):
            if name.startswith(PACKAGES) and file != file_of(name):
                order.add(file, file_of(name))

    assert len(list(order.static_order())) > 100  # It raises on a circle, and names it.


def test_across_packages_only_public_names_are_used():
    public = {
        f"{package}.{name}"
        for package in (*PACKAGES[:2], "checkpointing.internal", "summaries.internal")
        for name in importlib.import_module(package).__all__
    }
    used = [pair for pair in imports("trainers/**/*.py") if pair[1].startswith(PACKAGES[:2])]

    assert used
    assert [(file, name) for file, name in used if name not in {*public, *PACKAGES}] == []


def defined_names(trees):
    """The attributes that these files define, and those of Python itself that they use."""
    own = {"_replace", "_asdict", "_fields", "_make", "_exit", "_register_atexit", "_getframe"}
    for node in (node for other in trees for node in ast.walk(other)):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            own.add(node.target.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.update([node.attr] if getattr(node.value, "id", None) == "self" else [])
    return own


def foreign_private_names(tree, own):
    """The private names that a file imports or uses, but for its package's `own`."""

    def named(node):
        if isinstance(node, ast.Attribute):
            return node.attr
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            return getattr(node.args[1], "value", None) if len(node.args) > 1 else None

    for node in ast.walk(tree):
        name = named(node)
        if isinstance(name, str) and re.fullmatch(r"_[^_].*|__internal__", name):
            yield from [] if name in own else [name]
        elif isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
            private = r"\b(?:(?:tensorflow|tf)\.(?:python|core)|keras\.src)\b"
            yield from re.findall(private, ast.unparse(node))


def test_the_guard_on_private_names_sees_imports_and_attributes():
    tree = ast.parse(
        "from keras.src import x; tf.__internal__.y; model._layers; getattr(model, '_tracker')\n"
        "self._mine = other._mine"
    )

    found = set(foreign_private_names(tree, defined_names([tree])))

    assert found == {"keras.src", "__internal__", "_layers", "_tracker"}


@pytest.mark.parametrize("package", PACKAGES)
def test_private_names_of_other_packages_stay_in_their_own_files(package):
    trees = {file: tree for file, tree in sources() if file.startswith(package)}
    own = defined_names(trees.values())
    allowed = re.findall(r"`(\S+\.py)`", docs_section("Private names"))

    found = {file: set(foreign_private_names(tree, own)) for file, tree in trees.items()}

    assert {file: names for file, names in found.items() if names and file not in allowed} == {}


def docs_section(title):
    return (ROOT / "docs/architecture.md").read_text().split(f"## {title}")[1].split("\n## ")[0]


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
