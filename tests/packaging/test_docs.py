"""The manual's examples run, its links lead somewhere, and its copies of facts are current."""

import re

import pytest

import fused_rope_paddle
from tests.support.helpers import ROOT, needs_rules

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"```.*?```", re.DOTALL)
LINK = re.compile(r"\]\(([^)]+)\)")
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


def prose(page):
    return CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.stem)
def test_its_links_lead_somewhere(page):
    for link in LINK.findall(prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def language_free(name, other):
    """What a README says that translation must not change."""
    first_line, text = (ROOT / name).read_text(encoding="utf-8").split("\n", 1)
    assert LINK.findall(first_line) == [other]
    words = CODE.sub("", text)
    return {
        "code": [re.sub(r" +# .*", "", block) for block in CODE.findall(text)],
        "names and commands": sorted(re.findall(r"`([^`]+)`", words)),
        "figures": re.findall(r"\d+(?:[.,]\d+)*", words),
        "links": LINK.findall(words),
    }


def test_the_chinese_readme_has_the_english_ones_commands_code_and_figures():
    assert language_free("README_cn.md", "README.md") == language_free("README.md", "README_cn.md")


def test_the_changelog_begins_with_this_version():
    latest = re.search(r"^## (.*)", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[1]
    assert latest == fused_rope_paddle.__version__
