"""help() is enough to use each public name, and the manual's tables say what it says."""

import doctest
import inspect

import pytest

import fused_rope_paddle
from scripts.argument_tables import PAGES, TABLE, described, public, updated


def names_in(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from names_in(value, f"{name}.")
            continue
        yield prefix + name
        for member in vars(value) if inspect.isclass(value) else ():
            is_public = not member.startswith("_") and member != "extra_repr"
            if is_public and callable(getattr(value, member)):
                yield f"{name}.{member}"


each_name = pytest.mark.parametrize("name", [*names_in(fused_rope_paddle)])


@each_name
def test_its_example_runs(name):
    example = doctest.DocTestParser().get_doctest(public(name).__doc__, {}, name, None, 0)
    assert any(x.want for x in example.examples), "it needs an example that shows a result"
    report = []
    assert not doctest.DocTestRunner().run(example, out=report.append).failed, "".join(report)


@each_name
def test_it_describes_each_argument_once_without_the_manual(name):
    function = public(name)
    arguments = [x for x in inspect.signature(function).parameters if x != "self"]
    assert sorted(x for names, _ in described(function) for x in names) == sorted(arguments)
    assert ".md" not in function.__doc__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manuals_tables_come_from_the_docstrings(page):
    assert page.read_text() == updated(page), "run: python scripts/argument_tables.py"
    assert "| Argument |" not in TABLE.sub("", page.read_text())
