"""Each page's examples run in order, in an empty folder. Its links work and its tables render."""

import ast
import contextlib
import importlib.util
import io
import itertools
import os
import re
import runpy
import signal
import subprocess
from pathlib import Path

import PIL.Image
import pytest
from markdown_it import MarkdownIt

from summaries import SummaryWriter, read_run
from tests.support.jobs import STEPKEEPER, exit_code, forked, run_forked
from trainers.testing import curve_differences

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


# What a test cannot do: install, fetch, or use a bucket, a cluster or a scheduler.
OUT_OF_REACH = r"pip install|scripts/|--download|s3://|TF_CONFIG|SBATCH"
USES_THE_RUNS_OF = {"runs.md": ROOT / "docs/how-to/branch-a-run.md"}


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def run_in(folder, source, die_at=None):
    def scalar(self, *args, **kwargs):
        write(self, *args, **kwargs)
        if kwargs.get("step", self.global_step) == die_at:
            self.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    if die_at:
        write, SummaryWriter.scalar = SummaryWriter.scalar, scalar
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    Path("example.py").write_text(source)  # AutoGraph needs a file.
    runpy.run_path("example.py", run_name="__main__")


def run_twice_in(folder, source):
    for _ in range(2):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run_in(folder, source)
        assert printed.getvalue()


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
@pytest.mark.long
def test_the_examples_print_something_and_can_be_run_twice(page, tmp_path):
    absent = [
        f"import {name}\n"
        for name in ("gymnasium", "jax", "torch")
        if not importlib.util.find_spec(name)
    ]
    blocks = [block for block in examples(page) if not any(line in block for line in absent)]
    run_forked(run_twice_in, tmp_path, "\n".join(blocks))


@pytest.mark.parametrize(
    ("index", "folder", "die_at", "steps"),
    [(1, "loop/train", 300, range(100, 501, 100)), (2, "trainer/train", 300, range(100, 501, 100))],
)
@pytest.mark.long
def test_the_readmes_loops_resume_with_clean_curves(index, folder, die_at, steps, tmp_path):
    blocks = examples(PAGES[0])
    source = blocks[1] if index == 1 else blocks[1].partition("with Run(")[0] + blocks[2]
    run_forked(run_in, tmp_path / "unbroken", source)
    with forked(run_in, tmp_path / "killed", source, die_at) as process:
        assert exit_code(process) == -signal.SIGKILL
    run_forked(run_in, tmp_path / "killed", source)

    assert read_run(tmp_path / "killed/runs" / folder).scalars("loss").steps.tolist() == [*steps]
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "killed"))


def shell_script(page):
    """Its commands, without comments, and without TensorBoard, which would serve for ever."""
    blocks = [re.sub(r" +# .*", "", block) for block in examples(page, "sh")]
    script = "".join(block for block in blocks if not re.search(OUT_OF_REACH, block))
    script = re.sub(r"^stepkeeper diff .*", r"\g<0> || test $? = 1", script, flags=re.MULTILINE)
    return re.sub(r"^tensorboard .*\n", "", script, flags=re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * ("keeper train" in script))
        for page in PAGES
        if (script := shell_script(page))
    ],
)
@pytest.mark.long
def test_the_shell_examples_work_after_the_python_ones(page, tmp_path):
    if re.search("stepkeeper plot|parquet", script := shell_script(page)):
        pytest.importorskip("matplotlib")
        pytest.importorskip("pyarrow")
    run_forked(run_in, tmp_path, "\n".join(examples(USES_THE_RUNS_OF.get(page.name, page))))
    PIL.Image.linear_gradient("L").save(tmp_path / "picture.png")
    path = f"{Path(STEPKEEPER[0]).parent}{os.pathsep}{os.environ['PATH']}"

    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "timeout": 900}
    done = subprocess.run(["bash", "-exc", script], capture_output=True, text=True, **options)

    assert done.returncode == 0, done.stderr
    assert not re.search("^stepkeeper: ", done.stderr, re.MULTILINE), done.stderr


def broken_tables(text):
    """The rows that show as a paragraph of pipes, or whose cells do not match the header's."""
    tokens, lines = MarkdownIt().enable("table").parse(text), text.splitlines()
    for before, token in itertools.pairwise(tokens):
        if before.type == "paragraph_open":
            words = "".join(child.content for child in token.children if child.type == "text")
            yield from [token.content] * (words.count("|") > 1)
    for start, end in (token.map for token in tokens if token.type == "table_open"):
        bars = [len(re.findall(r"(?<!\\)\|", line)) for line in lines[start:end]]
        yield from (lines[start + row] for row, count in enumerate(bars) if count != bars[0])


def test_a_broken_table_is_found():
    table = "| a | b |\n|---|---|\n| 1 | 2 |\n"
    broken = [table.replace("\n", " "), table + "Text.", table.replace("1", "`1|3`")]
    assert [len(list(broken_tables(text))) for text in [table, *broken]] == [0, 1, 1, 1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_render(page):
    assert list(broken_tables(page.read_text())) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(path, heading):
        target = page.parent / path if path else page
        if not (heading and target.exists()):
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return heading in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())

    assert [link for link in links if not exists(*link)] == []


def texts(node):
    """The strings under a node, with a gap where a value is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else "\0" for part in node.values
        )
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def test_the_page_of_warnings_and_the_source_agree():
    page = (ROOT / "docs/warnings.md").read_text()
    titles = [" ".join(title.split()) for title in re.findall(r"^\*\*(.*?)\*\*", page, re.M | re.S)]
    entries = [".*".join(re.escape(part.strip(" .")) for part in t.split("…")) for t in titles]
    files = [
        path
        for name in ("summaries", "checkpointing", "trainers")
        for path in ROOT.glob(f"{name}/**/*.py")
    ]
    trees = [ast.parse(path.read_text()) for path in files]
    source = "\n".join(text for tree in trees for text in texts(tree))
    calls = [
        "".join(texts(node.args[0]))
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and re.search(r"warn(_once)?$", ast.unparse(node.func))
    ]

    assert [entry for entry in entries if not re.search(entry.strip(".*"), source)] == []
    assert [c for c in calls if c and not any(re.search(entry, c) for entry in entries)] == []
