"""What the benchmark must know of a call to check it, to time it, and to give it to PyTorch."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks import gpu
from benchmarks.records import row_name

Floats = NDArray[np.float64]
Tokens = NDArray[np.int64]  # [tokens, 2]: the batch and the place in the sequence of each.
Random = Callable[[Sequence[int], str], Any]  # Makes a tensor of Paddle's or PyTorch's.
Function = Callable[..., Sequence[Any]]  # From a work's inputs to its outputs.
EPS = 1e-6  # The norms' default.


class Shape(NamedTuple):
    batch: int
    seq: int
    q_heads: int
    k_heads: int  # 0 for an op with one operand.
    head_dim: int

    @property
    def heads(self) -> list[int]:
        return [count for count in (self.q_heads, self.k_heads) if count]

    def __str__(self) -> str:
        return f"{self.batch}, {self.seq}, {'+'.join(map(str, self.heads))}, {self.head_dim}"


@dataclasses.dataclass(frozen=True)
class Array:
    """An input or output. Its `layout` orders its dimensions, and leaves out those it lacks."""

    batch: int
    seq: int
    heads: int
    width: int
    dtype: str = "bfloat16"
    layout: str = "bshd"
    transposed: bool = False  # A "bhsd" view of what is "bshd" in memory.

    @property
    def shape(self) -> list[int]:
        extents = {"b": self.batch, "s": self.seq, "h": self.heads, "d": self.width}
        return [extents[dim] for dim in self.layout]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * gpu.item_bytes(self.dtype)

    def make(self, random: Random) -> Any:
        if not self.transposed:
            return random(self.shape, self.dtype)
        in_memory = [self.batch, self.seq, self.heads, self.width]
        return random(in_memory, self.dtype).transpose([0, 2, 1, 3])

    def read(self, x: Any, tokens: Tokens) -> Floats:
        """[tokens, heads, width] of such a tensor with any strides, broadcast over the tokens."""
        if list(x.shape) != self.shape:
            raise AssertionError(f"expected the shape {self.shape}, got {list(x.shape)}")
        own = x.strides if isinstance(x, Tensor) else x.stride()
        strides = dict.fromkeys("bsh", 0) | dict(zip(self.layout, own, strict=True))
        offsets = tokens % (self.batch, self.seq) @ (strides["b"], strides["s"])
        addresses = [x.data_ptr() + int(at) * gpu.item_bytes(self.dtype) for at in offsets]
        rows = (self.heads, self.width, strides["h"], self.dtype)
        return np.stack([gpu.read_rows(address, *rows) for address in addresses])


def weight(width: int, dtype: str = "bfloat16") -> Array:
    return Array(1, 1, 1, width, dtype, "d")


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some tokens of a call's tensors, as Array.read gives them."""

    tokens: Tokens
    inputs: list[Floats]
    incoming: list[Floats]  # The gradients of the outputs.
    peer_outputs: list[Floats] | None = None  # Only these tell what a peer's dropout drew.


@dataclasses.dataclass(frozen=True)
class Work(abc.ABC):
    shape: Shape

    can_be_captured = True

    @property
    @abc.abstractmethod
    def variant(self) -> str:
        """In words, all but the shape."""

    @property
    @abc.abstractmethod
    def inputs(self) -> list[Array]: ...

    @property
    @abc.abstractmethod
    def outputs(self) -> list[Array]: ...

    @property
    @abc.abstractmethod
    def variables(self) -> int:
        """How many inputs, from the first, get a gradient. With none, only forward is timed."""

    @property
    def saved_bytes(self) -> int:
        """Of the variables, what backward reads again."""
        return sum(x.size for x in self.inputs[: self.variables])

    @abc.abstractmethod
    def fused(self) -> Function:
        """This library's call."""

    def chain(self) -> Function:
        """The ops of model code in PyTorch, for a work that `for_torch` returns."""
        raise TypeError(f"{self.variant} has no counterpart in PyTorch")

    @abc.abstractmethod
    def forward(self, sample: Sample) -> Sequence[Floats]:
        """The outputs, by the oracle."""

    @abc.abstractmethod
    def backward(self, sample: Sample) -> Sequence[Floats]:
        """Likewise the gradients, without the weights', which no sample of tokens can give."""

    def for_torch(self) -> Work:
        return self

    def make_inputs(self, random: Random) -> list[Any]:
        return [x.make(random) for x in self.inputs]

    @property
    def traffic(self) -> int:
        return sum(x.size for x in self.inputs + self.outputs)

    @property
    def backward_traffic(self) -> int:
        return self.traffic + self.saved_bytes


class Entry(NamedTuple):
    """A row to be measured."""

    label: str
    work: Work
    peers: Sequence[str] = ()
    draw: int = 0  # From 1 if it was drawn at random, so that equal draws are both counted.

    @property
    def name(self) -> str:
        name = row_name(self.label, self.work.shape, self.work.variant)
        return f"{name}; draw {self.draw}" if self.draw else name


def asking_for(peer: str, groups: Mapping[str, Sequence[Entry]]) -> list[tuple[str, Entry]]:
    """The entries that are timed beside `peer`, each with its group."""
    return [(group, x) for group, entries in groups.items() for x in entries if peer in x.peers]
