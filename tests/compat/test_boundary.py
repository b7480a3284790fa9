"""The C++ reaches past what Paddle documents only under compat/, and never crashes on it."""

import functools
import os
import re
import shutil
import subprocess
import sys

import pytest

from fused_rope_paddle._build_info import FOLDER, HAS_SHARDING_RULES
from scripts import check_layout
from tests.support.helpers import PADDLE_FLAGS, ROOT, needs_paddle_3

SOURCES = [x for top in ("custom_ops", "spmd_rules") for x in (ROOT / top).rglob("*.*")]
LIST = ROOT / "custom_ops/compat/undeclared.h"
LIBRARIES = sorted(FOLDER.glob("*.so"))

# What paddle/extension.h gives a custom op, and the header of sharding rules.
DOCUMENTED_HEADERS = {
    "paddle/common/ddim.h",
    "paddle/phi/api/ext/op_meta_info.h",
    "paddle/phi/api/ext/spmd_infer.h",
    "paddle/phi/api/include/tensor.h",
    "paddle/phi/common/data_type.h",
    "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h",
}
# The headers that those, or the ones in compat/, include in turn.
UNDOCUMENTED = re.compile(
    r"\b(egr::|paddle::(pybind|experimental|framework)|(set_)?impl\(|\w+_autograd_meta|Dense\b|"
    r"DenseTensor\b|DistTensor|DeviceContext|Allocation\b|OpMetaInfo(Map)?\b|\w+Factory|context->)"
)


def code_of(path):
    return re.sub(r"//.*", "", path.read_text())


def headers_in(path):
    return set(re.findall(r'#include "(paddle/.+)"', code_of(path)))


def test_all_else_keeps_to_the_documented_interface():
    for path in (x for x in SOURCES if "compat" not in x.parts):
        assert headers_in(path) <= DOCUMENTED_HEADERS, path
        assert not UNDOCUMENTED.search(code_of(path)), path


def test_only_the_list_declares_what_is_paddles():
    declares = r"namespace (paddle|phi|egr|common|pir)\b|\basm\(\s*\"_Z|\bdl(v?sym|open)\b"
    assert [x for x in SOURCES if re.search(declares, code_of(x))] == [LIST]


@functools.cache
def imported():
    """From each symbol that our libraries take from Paddle's to its class, if any, and its name."""
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", *LIBRARIES], text=True
    )
    symbols = re.findall(r" [Uw] (_Z\w+)$", listing, re.M)
    readable = subprocess.check_output(["c++filt", "--no-params", *symbols], text=True)
    names = (re.sub(r"<.*>|\[abi:\w+\]|.* for ", "", x).split("::") for x in readable.splitlines())
    return {
        symbol: name[-2:]
        for symbol, name in zip(symbols, names, strict=True)
        if name[0] in ("paddle", "phi", "egr", "common", "pir")
    }


@functools.cache
def words_in_headers():
    """Every word in the headers of Paddle that we include."""
    headers = {x for path in SOURCES for x in headers_in(path)}
    headers = {x for x in headers if HAS_SHARDING_RULES or not re.search("spmd|dist", x)}
    command = ["c++", *PADDLE_FLAGS, "-E", "-P", "-x", "c++", "-"]
    text = "".join(f'#include "{x}"\n' for x in sorted(headers))
    words = re.findall(r"\w+", subprocess.check_output(command, input=text, text=True))
    return {*words, "stream"}  # Tensor::stream, which needs CUDA's headers.


def is_in_a_header(name):
    return {re.search(r"\w+", part)[0] for part in name} <= words_in_headers()


def test_every_symbol_without_a_header_is_in_the_list():
    undeclared = {x: name for x, name in imported().items() if not is_in_a_header(name)}
    in_list = re.findall(r'(\w+)\((?!std|const paddle::Tensor&\))|"(_Z\w+)"', code_of(LIST))
    listed = {function or symbol for function, symbol in in_list}
    assert len(undeclared) >= 7
    for symbol, name in undeclared.items():
        assert symbol in listed or name[-1] in listed, name


@pytest.mark.parametrize(
    "name", ["PyCheckTensor", "CheckAndTrans2Contiguous", "RegisterOperatorWithMetaInfoMap"]
)
def test_beside_a_paddle_that_lacks_one_the_import_says_so(tmp_path, name):
    """Renames an imported symbol to one that Paddle lacks: one in each library, and a weak one."""
    copy = shutil.copytree(FOLDER, tmp_path / FOLDER.name)
    for library in copy.glob("*.so"):
        library.write_bytes(library.read_bytes().replace(name.encode(), f"{name[:-1]}_".encode()))
    # Lazy binding would put the failure off until a call, and then end the process.
    script = "import os, sys, paddle; sys.setdlopenflags(os.RTLD_LAZY); import fused_rope_paddle"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 1
    message = result.stderr.decode().splitlines()[-1]
    assert re.match(
        rf"ImportError: .* cannot work with Paddle .* not export .*{name[:-1]}", message
    )


@needs_paddle_3
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit's headers")
@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("void Use(std::vector<paddle::OpMetaInfo>* ops) { delete ops; }", "~OpMetaInfo"),
        ("auto* Use(std::vector<paddle::OpMetaInfo>& ops) { return &ops[1]; }", "operator[]"),
        ("int Use(Probe& x) { return x.last; }", "Use"),
        ("void Use(Probe& x) { x.Last(); }", "Use"),
        ("size_t Use(paddle::OpMetaInfo* op, Probe& x) { return !op + x.first; }", None),
    ],
)
def test_the_layout_check_sees_sizes_offsets_and_vtables(tmp_path, body, culprit):
    """`make check-layout` runs it on all of the glue."""
    (tmp_path / "use.cc").write_text(f"""
#include "paddle/phi/api/ext/op_meta_info.h"
struct Probe {{
  int first;
#ifdef PADDLE_WITH_NCCL
  int more;
  virtual void More();
#endif
  int last;
  virtual void Last();
}};
{body}
""")
    check_layout.write_stand_ins(tmp_path)
    verbose = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', verbose.stderr)[1]
    command = [os.environ.get("CXX", "c++"), *PADDLE_FLAGS, f"-I{toolkit}", f"-I{toolkit}/cccl"]
    found = check_layout.differences([*command, str(tmp_path / "use.cc")], tmp_path)
    assert any(culprit in name for name in found) if culprit else not found
