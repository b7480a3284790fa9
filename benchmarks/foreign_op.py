"""Times another library's custom op before and after ours are imported and used.

It prints both lists of samples, in microseconds. It needs a process of its own.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import paddle
from paddle.base import core

SOURCE = """
#include "paddle/phi/api/ext/op_meta_info.h"
std::vector<paddle::Tensor> Same(const paddle::Tensor& x) { return {x}; }
PD_BUILD_OP(foreign).Inputs({"x"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(Same));
"""
CALLS = 200


def load(folder: Path) -> None:
    root = Path(paddle.__file__).parent
    (folder / "op.cc").write_text(SOURCE)
    options = ["-std=c++17", "-O2", "-shared", "-fPIC", "-DPADDLE_NO_PYTHON"]
    options += ["-DPADDLE_WITH_CUSTOM_KERNEL", f"-I{root}/include", f"-I{root}/include/third_party"]
    libraries = [*root.glob("libs/libphi*.so"), root / "libs/libcommon.so"]
    subprocess.run(["c++", *options, "op.cc", *libraries, "-o", "op.so"], cwd=folder, check=True)
    core.load_op_meta_info_and_register_op(str(folder / "op.so"))


def main() -> None:
    paddle.set_device("cpu")
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal(16, np.float32))

    def samples() -> list[float]:
        seconds = timeit.repeat(
            lambda: core.eager._run_custom_op("foreign", x), number=CALLS, repeat=501
        )
        return [each * 1e6 / CALLS for each in seconds]

    with tempfile.TemporaryDirectory() as folder:
        load(Path(folder))
    before = samples()
    for entry in importlib.import_module("tests.support.catalogue").CATALOGUE.values():
        entry.call(*entry.tensors(entry.draw(np.random.default_rng(0)), grad=True))
    print(json.dumps([samples(), before]))


if __name__ == "__main__":
    main()
