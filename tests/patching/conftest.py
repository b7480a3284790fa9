import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def import_module(tmp_path, monkeypatch):
    """Imports source code as client0, then client1, and so on."""
    names = []

    def load(source):
        names.append(f"client{len(names)}")
        (tmp_path / f"{names[-1]}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(names[-1])

    yield load
    for name in names:
        del sys.modules[name]
