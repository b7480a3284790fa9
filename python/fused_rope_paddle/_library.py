"""Loads the compiled code and registers its ops with Paddle."""

from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from ._build_info import FOLDER

load_op_meta_info_and_register_op(str(FOLDER / "libfused_rope_ops.so"))

from . import _native as native  # noqa: E402

__all__ = ["native"]
