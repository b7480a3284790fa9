"""The manual's examples run, and its generated table is current."""

import re

import pytest

from tests.support.helpers import ROOT, needs_rules

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{i}", marks=[needs_rules] * (page.stem == "sharding"))
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, {})


@needs_rules
def test_the_sharding_table_is_what_the_rules_say():
    from scripts.sharding_table import table

    assert table() in (ROOT / "docs/sharding.md").read_text()
