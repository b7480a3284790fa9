"""The rows that every run has, by group. Most are the shapes of real models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import paddle

from benchmarks.fused import RmsNormRope, SplitMlaKv, SplitQkv
from benchmarks.records import COMPILED, EAGER, FLASHINFER, PADDLE
from benchmarks.rotation import ACROSS_HEADS, BY_HEAD, DROP_IN, PARTIAL, ByPosition, ByTables
from benchmarks.softmax import Softmax
from benchmarks.work import Entry, Shape

TRAINING, DECODING = "Training", "Decoding"
LLAMA, FEW_HEADS = Shape(4, 8192, 32, 8, 128), Shape(1, 32768, 8, 1, 128)
FLOAT8 = "float8_e4m3fn"


def qk_norm() -> Iterator[Entry]:
    narrow = functools.partial(ByTables, norm=BY_HEAD, per_batch=True)
    wide = functools.partial(narrow, float32_tables=True)
    for label, work in {
        "Qwen3-0.6B": narrow(Shape(4, 4096, 16, 8, 128)),
        "Qwen3-0.6B, one short batch": narrow(Shape(1, 2048, 16, 8, 128)),
        "Qwen3-8B, one rank of eight": wide(Shape(1, 32768, 4, 1, 128)),
        "FLUX": wide(Shape(2, 4608, 24, 24, 128), pairing="adjacent"),
        "Lumina 2": wide(Shape(4, 4096, 24, 8, 96), pairing="adjacent"),
        "OLMo 2 7B": wide(Shape(2, 4096, 32, 32, 128), norm=ACROSS_HEADS),
    }.items():
        yield Entry(label, work, [COMPILED, EAGER])

    shared = functools.partial(ByTables, norm=BY_HEAD)
    wan = functools.partial(ByTables, norm=ACROSS_HEADS, pairing="adjacent")
    gemma = functools.partial(shared, weight_offset=1.0)
    yield Entry("Qwen3-8B", shared(Shape(4, 4096, 32, 8, 128)))
    yield Entry("Qwen3-235B", shared(Shape(2, 4096, 64, 4, 128)))
    yield Entry("Gemma 3 12B", gemma(Shape(4, 4096, 16, 8, 256)), [COMPILED, EAGER])
    yield Entry("Gemma 3 27B", gemma(Shape(4, 4096, 32, 16, 128)))
    yield Entry("Wan 14B", wan(Shape(1, 16384, 40, 40, 128)), [COMPILED, EAGER])
    yield Entry("Wan 1.3B", wan(Shape(1, 32760, 12, 12, 128)))
    yield Entry("OLMo 2 32B", shared(Shape(4, 4096, 40, 8, 128), norm=ACROSS_HEADS))


def rotation() -> Iterator[Entry]:
    drop_in, peers = functools.partial(ByTables, call=DROP_IN), [COMPILED, FLASHINFER, PADDLE]
    for shape in [LLAMA, Shape(1, 4096, 32, 8, 128), FEW_HEADS, Shape(8, 2048, 16, 16, 64)]:
        yield Entry(TRAINING, drop_in(shape), peers)
    for batch in (64, 1):
        yield Entry(DECODING, drop_in(Shape(batch, 1, 32, 8, 128)), peers)

    for shape in (LLAMA, FEW_HEADS):
        for work in [
            drop_in(shape, pairing="adjacent"),
            drop_in(shape, dtype="float16"),
            drop_in(shape, dtype="float32"),
            ByPosition(shape, layout="sbhd"),
            ByPosition(shape, layout="bhsd"),
            ByPosition(shape, transposed=True),
            ByPosition(shape, projection=True),
            ByPosition(shape, in_place=True),
        ]:
            yield Entry("other layouts, views and dtypes", work)
        for work in [
            drop_in(shape, float32_tables=True),
            drop_in(shape, with_ids=True),
            *(ByPosition(shape, source=x) for x in ("a base", "ids", "YaRN", "three axes")),
        ]:
            yield Entry("other sources of angles", work)

    def heads(size: int) -> Shape:
        return Shape(2, 4096, 32, 8, size)

    for work in [
        *(drop_in(heads(size)) for size in (72, 80, 96, 256)),
        ByPosition(heads(128), window=64),
        ByPosition(heads(80), window=32),
        ByPosition(heads(192), start=128),
    ]:
        yield Entry("other heads and windows", work)
    packed = ByPosition(Shape(1, 65536, 32, 8, 128), source="packed sequences", layout="shd")
    for work in (packed, ByPosition(Shape(1, 2**18, 32, 8, 128))):
        yield Entry("packed and long sequences", work)


def apply() -> Iterator[Entry]:
    """The views and tables that each model's code passes."""
    own = functools.partial(ByTables, transposed=True, per_batch=True)
    llama, to_half = Shape(4, 4096, 32, 8, 128), "adjacent_to_half"
    for label, work in {
        "Llama": own(llama),
        "Llama, float32 tables": own(llama, float32_tables=True),
        "Llama, learned tables": own(llama, learned=True),
        "ERNIE": own(Shape(4, 4096, 20, 4, 128), pairing="adjacent", per_pair=True),
        "gpt-oss": own(Shape(4, 4096, 64, 8, 64), per_pair=True),
        "GLM-4.5": own(Shape(2, 4096, 96, 8, 128), window=64),
        "DeepSeek": own(Shape(2, 4096, 128, 1, 64), pairing=to_half),
        "DeepSeek's q": ByTables(
            Shape(1, 4096, 128, 0, 192), call=PARTIAL, pairing=to_half, start=128
        ),
        "Qwen-VL's tower": ByTables(Shape(1, 32768, 16, 16, 80), float32_tables=True),
    }.items():
        yield Entry(label, work, [COMPILED] * (label == "Qwen-VL's tower"))


def fused() -> Iterator[Entry]:
    rows = [Shape(1, 32768, 1, 0, 4096), Shape(1, 16384, 1, 0, 5120), Shape(1, 32768, 32, 0, 128)]
    for shape in rows:
        yield Entry("rms_norm_rope", RmsNormRope(shape), [COMPILED] * (shape == rows[0]))
        if hasattr(paddle, FLOAT8):
            yield Entry("rms_norm_rope to float8", RmsNormRope(shape, out_dtype=FLOAT8))
    for shape in [LLAMA, FEW_HEADS, Shape(8, 2048, 16, 16, 64), Shape(4, 4096, 16, 16, 72)]:
        yield Entry("split_qkv", SplitQkv(shape), [COMPILED] * (shape == LLAMA))
    yield Entry("split_mla_kv", SplitMlaKv(Shape(1, 4096, 128, 0, 128)), [COMPILED])
    yield Entry("split_mla_kv", SplitMlaKv(Shape(4, 4096, 16, 0, 128)))


def softmax() -> Iterator[Entry]:
    for batch, heads, length in [(512, 16, 128), (256, 12, 197), (32, 16, 512), (4, 16, 2048)]:
        work = Softmax(Shape(batch, length, heads, 0, length))
        yield Entry("masked_softmax_dropout", work, [COMPILED] * (length in (197, 2048)))
    yield Entry("masked_softmax_dropout", Softmax(Shape(32, 512, 16, 0, 512), "additive"))
    yield Entry("masked_softmax_dropout", Softmax(Shape(1, 512, 2, 0, 131072)))


GROUPS: dict[str, Callable[[], Iterator[Entry]]] = {
    "qk-norm": qk_norm,
    "rotation": rotation,
    "apply": apply,
    "fused": fused,
    "softmax": softmax,
}
