import doctest
import inspect

import pytest

from scripts import api_reference

DOCUMENTED = {name: value for _, name, value in api_reference.public_objects() if value.__doc__}


def test_the_page_is_what_the_docstrings_give():
    assert api_reference.PAGE.read_text() == api_reference.render(), (
        "Run python -m scripts.api_reference."
    )


def test_every_public_function_and_class_has_a_docstring():
    names = [name for _, name, _ in api_reference.public_objects() if "." not in name]

    assert [name for name in names if name not in DOCUMENTED] == []


@pytest.mark.parametrize("name", [name for name, x in DOCUMENTED.items() if ">>>" in x.__doc__])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = DOCUMENTED[name]
    module = inspect.getmodule(getattr(value, "fget", value))
    names = {name.partition(".")[0]: DOCUMENTED[name.partition(".")[0]]} | vars(module)
    example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0)

    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)

    assert results.attempted
    assert not results.failed
