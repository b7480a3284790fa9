"""Trains the Llama with its sequence sharded, and prints the losses beside one rank's.

python -m examples.launch 2 examples.train_sharded
python -m examples.launch 4 examples.train_sharded --head-ranks 2
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from examples import llama

BATCH, SEQ = 4, 64
TOLERANCE = 1e-4  # Ranks add up the same float32 terms in another order.


def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Bytes of the model's own source, and the byte after each."""
    text = np.frombuffer(Path(llama.__file__).read_bytes(), np.uint8).astype(np.int64)
    for starts in np.random.default_rng(0).integers(0, len(text) - SEQ, (steps, BATCH, 1)):
        window = text[starts + np.arange(SEQ + 1)]
        yield paddle.to_tensor(window[:, :-1]), paddle.to_tensor(window[:, 1:])


def shard_heads(name: str, layer: paddle.nn.Layer, mesh: dist.ProcessMesh) -> None:
    dim = {"qkv_proj": 1, "o_proj": 0}.get(name.rpartition(".")[2])
    if dim is not None and mesh.ndim == 2:
        layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate(), dist.Shard(dim)])


def train(steps: int, mesh: dist.ProcessMesh | None) -> tuple[list[float], set[str]]:
    """The loss at each step, and how the rotated q and k were placed."""
    config = llama.Config()
    fused = llama.fused_split(config)
    placements: set[str] = set()

    def split(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = fused(qkv)
        placements.update(str(x.placements) for x in (q, k))
        return q, k, v

    paddle.seed(0)
    model = llama.Llama(config, split)
    if mesh is not None:
        dist.shard_layer(model, mesh, shard_heads)
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())
    losses = []
    for tokens, targets in batches(steps):
        if mesh is not None:
            by_sequence = [dist.Shard(1), dist.Replicate()][: mesh.ndim]
            tokens = dist.shard_tensor(tokens, mesh, by_sequence)
        loss = paddle.nn.functional.cross_entropy(llama.whole_sequence(model(tokens)), targets)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss.numpy()))
    return losses, placements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--head-ranks", type=int, default=1, help="ranks that split the heads")
    options = parser.parse_args()

    dist.init_parallel_env()
    ranks = np.arange(dist.get_world_size())
    mesh = dist.ProcessMesh(
        ranks if options.head_ranks == 1 else ranks.reshape(-1, options.head_ranks)
    )
    alone, _ = train(options.steps, None)
    sharded, placements = train(options.steps, mesh)
    dist.barrier()

    if dist.get_rank() == 0:
        print(f"Rotated q and k, [batch, seq, heads, head_dim]: {', '.join(sorted(placements))}")
        print(f"step  one rank  {len(ranks)} ranks  difference")
        for step, (one, many) in enumerate(zip(alone, sharded, strict=True), start=1):
            print(f"{step:4}  {one:8.5f}  {many:7.5f}  {abs(one - many):10.1e}")
    np.testing.assert_allclose(sharded, alone, rtol=0, atol=TOLERANCE)


if __name__ == "__main__":
    main()
