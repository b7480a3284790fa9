"""Puts code that cannot be edited on the fused kernel.

`search` and `candidates` find the functions that might be rotations, and put a `replacement` in
each one's place. `reads` sorts its calls into *forms*, which differ only in their tensors' values.
`judging` tries the function once for each form, and gives one of the `recipes` or a refusal.
`norm` moves the q/k norm into the same kernel.
"""

from __future__ import annotations

from contextlib import ExitStack
from types import ModuleType

from paddle import nn

from .built_ins import BUILT_INS, replace_built_ins
from .candidates import replace_rotations
from .report import Counts, Entry


class Patch:
    """What `patch` returns. Printing it gives a report, and leaving it in a `with` undoes it.

    Args:
        target: As for `patch`.

    Examples:
        >>> import fused_rope_paddle
        >>> with fused_rope_paddle.patch() as built_ins:
        ...     built_ins.replaced[0]
        'paddle.incubate.nn.functional.fused_rotary_position_embedding'
    """

    def __init__(self, target: nn.Layer | ModuleType | None = None) -> None:
        if target is not None and not isinstance(target, (nn.Layer, ModuleType)):
            raise TypeError(
                f"target must be a paddle.nn.Layer, a module or None, got {type(target).__name__}"
            )
        with ExitStack() as restore:
            if target is None:
                self._entries = replace_built_ins({name: [] for name in BUILT_INS}, restore)
            else:
                self._entries = replace_rotations(target, restore)
            self._restore = restore.pop_all()

    @property
    def replaced(self) -> list[str]:
        """The full names of the functions that are being served, or have not been called yet."""
        return [*{x.name: x for x in self._listed() if x.fused or not x.reason}]

    @property
    def skipped(self) -> dict[str, str]:
        """For each function that is left as it is, its full name and the reason."""
        replaced = self.replaced
        return {x.name: x.reason for x in self._listed() if x.name not in replaced}

    @property
    def calls(self) -> dict[str, Counts]:
        """For each of those names, the calls so far that were `.fused` and `.unfused`."""
        # A function and its decorator's wrapper share a name. The one that is fused counts.
        entries = sorted(self._listed(), key=lambda x: x.fused)
        counts = {x.name: x.counts() for x in entries}
        return {name: counts[name] for name in (*self.replaced, *self.skipped)}

    def _listed(self) -> list[Entry]:
        is_fused = any(x.counts().fused for x in self._entries)
        return [x for x in self._entries if x.is_listed or x.fused or (x.reason and not is_fused)]

    def undo(self) -> None:
        """Puts the originals back, also in modules that imported a replacement meanwhile.

        Examples:
            >>> import fused_rope_paddle
            >>> from paddle.incubate.nn import functional
            >>> original = functional.fused_rotary_position_embedding
            >>> fused_rope_paddle.patch().undo()
            >>> functional.fused_rotary_position_embedding is original
            True
        """
        self._restore.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        calls, reasons = self.calls, {x.name: x.reason for x in self._listed() if x.fused}
        lines = [f"Replaced {len(self.replaced)}, skipped {len(self.skipped)}"]
        for name in self.replaced:
            fused, unfused = calls[name].fused, calls[name].unfused
            counts = f"{fused} calls fused, {unfused} unfused"
            why = f", as {reasons[name]}" if reasons.get(name) else ""
            lines += [f"  replaced {name}: {counts if fused or unfused else 'not called yet'}{why}"]
        lines += [f"  skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def patch(target: nn.Layer | ModuleType | None = None) -> Patch:
    """Puts a model's own rotation functions on the fused kernel, without editing the model.

    They are replaced at once, also in modules that imported them, so every model that calls them is
    affected. Each is checked when it is called, and runs as before unless the kernel gives the same
    result. A function that is replaced already is skipped, and undoing the second patch leaves the
    first in effect.

    Args:
        target: A model or a Python module. Its rotation functions and q/k norms are replaced, and
            Paddle's built-ins if it calls those. None replaces only the built-ins, which are
            `fused_rotary_position_embedding` and `fused_partial_rope`.

    Raises:
        TypeError: target is none of these.
        ValueError: target has no function that can be replaced. Nothing has changed.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import patch
        >>> def apply_rope(x, cos, sin):
        ...     a, b = x.chunk(2, -1)
        ...     return x * cos + paddle.concat([-b, a], -1) * sin
        >>> class Attention(paddle.nn.Layer):
        ...     def forward(self, q, angles):
        ...         return apply_rope(q, angles.cos(), angles.sin())
        >>> model = Attention()
        >>> with patch(model) as patched:
        ...     q = model(paddle.randn([2, 8, 16, 64]), paddle.randn([16, 64]))
        >>> [counts.fused for counts in patched.calls.values()]
        [1]
    """
    return Patch(target)
