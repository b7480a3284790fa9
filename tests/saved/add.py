"""`python -m tests.saved.add` saves a program for each op of the catalogue that has none yet."""

import shutil
import tempfile
from pathlib import Path

import paddle
from paddle.static import InputSpec

from fused_rope_paddle._compat.to_static import untranslated
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS

FOLDER = Path(__file__).with_name("ops")


class Model(paddle.nn.Layer):
    """The entry's call, on what `before` makes of each input."""

    def __init__(self, entry, before=None):
        super().__init__()
        self.before = paddle.nn.LayerList(before or [])
        self.call = untranslated(lambda inputs: self.run(entry, inputs))

    def run(self, entry, inputs):
        inputs = [layer(x) for layer, x in zip(self.before, inputs, strict=False)] or inputs
        for i, x in enumerate(inputs):
            x.stop_gradient = i >= len(entry.variables)  # That decides which op some calls use.
        return list(entry.call(*inputs))

    def forward(self, inputs):
        return self.call(inputs)


def save(model, shapes, path):
    specs = [InputSpec(shape, name=f"x{i}") for i, shape in enumerate(shapes)]
    paddle.jit.save(paddle.jit.to_static(model, [specs], full_graph=True), str(path))


if __name__ == "__main__":
    for name in IN_PROGRAMS:
        entry = CATALOGUE[name]
        if not (FOLDER / f"{name}.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                save(Model(entry), entry.variables + entry.tables, Path(scratch, name))
                shutil.copy(Path(scratch, f"{name}.json"), FOLDER)
