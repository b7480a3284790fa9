"""Loads the compiled code and registers its ops with Paddle."""

import json
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

_FOLDER = Path(__file__).parent
_REBUILD = "Rebuild it in its checkout: pip install --force-reinstall --no-deps --no-cache-dir ."


def _read_build_info() -> dict[str, str]:
    try:
        info: dict[str, str] = json.loads((_FOLDER / "build_info.json").read_text())
    except FileNotFoundError:
        raise ImportError(f"fused_rope_paddle in {_FOLDER} is not built. Run: make") from None
    # Paddle has no stable ABI, so loading the library could crash.
    built = (info["paddle_version"], info["paddle_cuda"] == "ON")
    found = (paddle.version.full_version, paddle.is_compiled_with_cuda())
    if built != found:
        old, new = (f"{version} ({'GPU' if gpu else 'CPU'})" for version, gpu in (built, found))
        raise ImportError(f"fused_rope_paddle was built for Paddle {old}, not {new}. {_REBUILD}")
    return info


BUILD_INFO = _read_build_info()
HAS_SHARDING_RULES = BUILD_INFO["sharding_rules"] == "ON"

load_op_meta_info_and_register_op(str(_FOLDER / "libfused_rope_ops.so"))

from . import _native as native  # noqa: E402

__all__ = ["BUILD_INFO", "HAS_SHARDING_RULES", "native"]
