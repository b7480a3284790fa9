"""Writes the manual's tables of arguments from the docstrings, which alone describe them.

A table follows a line such as `<!-- From the docstring of RotaryEmbedding.forward -->`.
"""

from __future__ import annotations

import inspect
import operator
import re
from pathlib import Path
from typing import Any

import fused_rope_paddle

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
TABLE = re.compile(r"(<!-- From the docstring of (\S+) -->\n)(?:\|.*\n)*")


def public(name: str) -> Any:
    return operator.attrgetter(name)(fused_rope_paddle)


def described(function: Any) -> list[tuple[list[str], str]]:
    """Each entry of its `Args:`, which may be for several arguments."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE)
    entries = re.findall(
        r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", section[1] if section else "", re.M
    )
    return [(names.split(", "), " ".join(text.split())) for names, text in entries]


def table(name: str) -> str:
    parameters = inspect.signature(public(name)).parameters
    keywords = [x.name for x in parameters.values() if x.kind == x.KEYWORD_ONLY]
    lines = ["| Argument | Meaning |", "|---|---|"]
    for names, text in described(public(name)):
        bare = (parameters[x].replace(annotation=inspect.Parameter.empty) for x in names)
        heading = ", ".join(f"`{x}`".replace("'", '"') for x in bare)
        note = " (keyword only)" if names[0] in keywords else ""
        lines.append(f"| {heading}{note} | {text} |")
    return "".join(f"{line}\n" for line in lines)


def updated(page: Path) -> str:
    return TABLE.sub(lambda found: found[1] + table(found[2]), page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page))
