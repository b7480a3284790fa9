"""examples/cpp/predict.cc runs the fused ops, in a process that never starts Python."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from examples.llama import Config, Llama, fused_split, unfused_split
from tests.deployment.exports import ops_of_ours
from tests.peers.patched import with_random_weights
from tests.support.helpers import ROOT, needs_paddle_3, run_python, values

PADDLE = Path(paddle.__file__).parent
LIBPYTHON = Path(*map(sysconfig.get_config_var, ("LIBDIR", "LDLIBRARY")))


@pytest.mark.slow
@pytest.mark.unsanitized  # Its program is not built with the sanitizers.
@needs_paddle_3
@pytest.mark.skipif(
    LIBPYTHON.suffix != ".so" or not LIBPYTHON.exists(),
    reason="the wheel's libpaddle.so needs Python's symbols, and this Python has no shared library",
)
def test_the_example(rng, tmp_path):
    program, folders = tmp_path / "predict", [PADDLE / "base", PADDLE / "libs", LIBPYTHON.parent]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{Path(__file__).parent}"]
    command += [
        ROOT / "examples/cpp/predict.cc",
        "-Wl,--no-as-needed",
        PADDLE / "base/libpaddle.so",
    ]
    command += [LIBPYTHON, "-ldl", *(f"-Wl,-rpath,{x}" for x in folders)]
    subprocess.run([*command, "-o", program], check=True)

    model, reference = (Llama(Config(), split(Config())) for split in (fused_split, unfused_split))
    reference.set_state_dict(with_random_weights(model, rng).state_dict())
    paddle.jit.save(model, str(tmp_path / "llama"), [InputSpec([1, None], "int64")])
    assert ops_of_ours(tmp_path / "llama")

    library = run_python("-m", "fused_rope_paddle", "--ops-library").strip()
    for tokens in (rng.integers(0, 256, seq) for seq in (3, 20)):
        output = subprocess.check_output([program, library, tmp_path / "llama", *map(str, tokens)])
        expected = values(reference(paddle.to_tensor(tokens[None])))[0, -1]
        logits = np.array(output.split()[-len(expected) :], float)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
