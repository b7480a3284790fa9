"""Checks that our code would suit a GPU wheel of Paddle 3. It needs nvcc, and no GPU.

Some of Paddle's types have other sizes, offsets or vtables in such a wheel, whose macros our build
cannot know. So each file that includes Paddle is compiled twice, as we compile it and with those
macros, and without inlining. A function that creates, copies, destroys or reads such a type then
has two different bodies, and is named.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FEATURES = ["CUDA", "TENSORRT", "NCCL", "CINN", "DNNL", "DISTRIBUTE"]
AS_A_WHEEL = [*(f"-DPADDLE_WITH_{name}" for name in FEATURES), "-UPADDLE_WITH_CUSTOM_KERNEL"]

# All that Paddle's headers need of other libraries, as far as ours include them.
STAND_IN = """#pragma once
#include <cuda.h>
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
enum cudnnStatus_t { CUDNN_STATUS_SUCCESS };
enum cufftResult_t { CUFFT_SUCCESS };
enum curandStatus_t { CURAND_STATUS_SUCCESS };
enum cusolverStatus_t { CUSOLVER_STATUS_SUCCESS };
enum cusparseStatus_t { CUSPARSE_STATUS_SUCCESS };
enum ncclResult_t { ncclSuccess };
enum ncclDataType_t { ncclInt8, ncclUint8, ncclInt, ncclInt64, ncclFloat16, ncclBfloat16, ncclFloat,
                      ncclDouble };
namespace phi::dynload { const char *cudnnGetErrorString(int), *ncclGetErrorString(int); }
namespace dnnl {
struct memory { enum data_type {}; enum format_tag { undef }; struct desc { void* handle[2]; }; };
}
namespace nvinfer1 { struct DimsExprs {}; struct IExprBuilder; }
"""
# Theirs, and those of Paddle's that only wrap them.
REPLACED_HEADERS = [
    *("cublas_v2.h", "cudnn.h", "cufft.h", "curand.h", "cusparse.h", "NvInfer.h", "dnnl.hpp"),
    *(f"paddle/phi/backends/dynload/{x}.h" for x in ("cublas", "cudnn", "curand", "cusolver")),
    *("paddle/phi/backends/dynload/nccl.h", "paddle/phi/backends/gpu/gpu_types.h"),
]


def write_stand_ins(folder: Path) -> None:
    for name in REPLACED_HEADERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("#include <stand_in.h>\n")
    (folder / "stand_in.h").write_text(STAND_IN)


def glue_commands(source: Path, build: Path, python: str) -> dict[str, list[str]]:
    """How a build with CUDA compiles each file that includes Paddle, less its output."""
    options = ["FUSED_ROPE_COMPILE_CUDA=ON", "FUSED_ROPE_CHECK_DRIVER=OFF", "FUSED_ROPE_WERROR=ON"]
    options += ["CMAKE_EXPORT_COMPILE_COMMANDS=ON", f"Python_EXECUTABLE={python}"]
    options += ["CMAKE_DISABLE_PRECOMPILE_HEADERS=ON"]
    configure = ["cmake", "-S", str(source), "-B", str(build), *(f"-D{x}" for x in options)]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
    entries = json.loads((build / "compile_commands.json").read_text())
    return {
        os.path.relpath(entry["file"], source): shlex.split(re.sub(r" -o \S+", "", command))
        for entry in entries
        if "-DPADDLE_NO_PYTHON" in (command := entry["command"])
    }


def definitions(command: list[str]) -> dict[str, str]:
    """The assembly of each function and vtable, with its labels numbered from 0."""
    to_text = ["-O0", "-g0", "-fno-asynchronous-unwind-tables", "-S", "-o", "-"]
    assembly = subprocess.check_output([*command, *to_text], text=True)
    bodies = re.findall(
        r"^\t\.type\t(_Z\S+), .function\n(.*?)^\t\.size\t\1,", assembly, re.M | re.S
    )
    bodies += re.findall(r"^(_ZTV\S+):\n((?:\t\.[qx]\w+\t.*\n)+)", assembly, re.M)
    # One function runs the initialisers of all headers, of which a wheel's macros bring more.
    return {name: _relabelled(x) for name, x in bodies if "__static_initialization" not in name}


def _relabelled(body: str) -> str:
    numbers: dict[str, int] = {}
    return re.sub(r"\.L\w+", lambda x: f".L{numbers.setdefault(x[0], len(numbers))}", body)


def differences(command: list[str], stand_ins: Path) -> list[str]:
    """The functions and vtables that depend on a wheel's macros."""
    ours = definitions(command)
    theirs = definitions([*command, *AS_A_WHEEL, f"-I{stand_ins}", "-w"])
    if not ours:
        raise RuntimeError(f"found no function in the assembly of {shlex.join(command)}")
    differing = "\n".join(name for name, body in ours.items() if theirs.get(name) != body)
    return subprocess.check_output(["c++filt"], input=differing, text=True).splitlines()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has the Paddle to check")
    parser.add_argument("--source", default=Path(__file__).parents[1], type=Path, help="a checkout")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_stand_ins(stand_ins := Path(scratch, "include"))
        python = os.path.abspath(arguments.python)
        commands = glue_commands(arguments.source.resolve(), Path(scratch, "build"), python)
        # Only some targets have the toolkit's headers.
        with_cuda = " ".join(commands["custom_ops/core/device.cc"])
        toolkit = [f"-isystem{x}" for x in re.findall(r"-isystem (\S+)", with_cuda)]
        found = [*pool.map(lambda x: differences([*x, *toolkit], stand_ins), commands.values())]
    for file, names in zip(commands, found, strict=True):
        for name in sorted(names, key=len):
            print(f"{file}: differs in a GPU wheel: {name[:200]}")
    print(f"{sum(map(bool, found))} of {len(found)} files depend on how Paddle was built")
    return any(found)


if __name__ == "__main__":
    sys.exit(main())
