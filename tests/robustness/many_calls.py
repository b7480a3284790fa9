"""Makes 100,000 calls that all differ, and prints by how many bytes each kind of memory grew."""

import ctypes
import gc
import json
import sys

import numpy as np
import paddle

import fused_rope_paddle as library
from fused_rope_paddle._compat.constants import from_numpy
from fused_rope_paddle._compat.distributed import global_positions

WARM_UP, CALLS = 10_000, 100_000
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 16}
CALLS_A_ROUND = 10


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


def in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    heap = mallinfo()
    on_gpu = paddle.device.cuda.memory_allocated() if paddle.get_device() != "cpu" else 0
    mapped, allocated = heap.field4, heap.field7
    return {"heap": mapped + allocated, "Python": 16 * sys.getallocatedblocks(), "GPU": on_gpu}


def one_round(i, data, dynamic):
    seq, heads, width = 1 + i % 97, 1 + i % 3, 8 * (1 + i % 5)
    x = from_numpy(data[: seq * 3 * heads * width].reshape(1, seq, 3 * heads, width))
    table = from_numpy(data[:width])
    layer = library.RotaryEmbedding(
        width, base=1e4 + i, scaling={"rope_type": "linear", "factor": 1 + i}
    )
    layer.rotate_(x, positions=i)
    dynamic(x[..., :8], positions=i)
    library.packed_positions(from_numpy(np.array([0, seq])), seq + i % 1009)
    library.zigzag_positions(2 * (1 + i % 1009), 1, 0)
    global_positions(1 + i % 1009)  # The one cache, which sharded calls fill.

    x.stop_gradient = i % 4 > 0
    outputs = [
        library.fused_rotary_position_embedding(x, rotary_emb_base=1e4 + i)[0],
        layer(x, positions=i)[0],
        layer.split_qkv(x.reshape([1, seq, -1]), heads, heads, i)[0],
        library.rms_norm_rope(x, table, table),
        library.masked_softmax_dropout(x, p=1 / (1 + i)),
    ]
    for out in outputs if not x.stop_gradient else []:
        paddle.grad([out], [x], [out.detach()])


def main():
    paddle.set_device(sys.argv[1])
    data = np.random.default_rng(0).standard_normal(40_000, np.float32)
    dynamic = library.RotaryEmbedding(8, scaling=DYNAMIC)
    for i in range((WARM_UP + CALLS) // CALLS_A_ROUND):
        if i == WARM_UP // CALLS_A_ROUND:
            before = in_use()
        one_round(i, data, dynamic)
    print(json.dumps({kind: size - before[kind] for kind, size in in_use().items()}))


if __name__ == "__main__":
    main()
