"""Puts code that cannot be edited on the fused kernel.

For a model, `search` finds the functions that might be rotations, `checking` runs each beside the
`conventions`, and `replacement` stands in for those that agree.
"""

from __future__ import annotations

from types import ModuleType

from paddle import nn

from .built_ins import replace_built_ins
from .models import replace_rotations


class Patch:
    """Replacements that are in effect. Leaving it as a context manager undoes them.

    Attributes:
        replaced: The full names of the functions that were replaced.
        skipped: For each function that was left as it is, its full name and the reason.
    """

    def __init__(self, target: nn.Layer | ModuleType | None = None) -> None:
        if target is not None and not isinstance(target, (nn.Layer, ModuleType)):
            raise TypeError(
                f"target must be a paddle.nn.Layer, a module or None, got {type(target).__name__}"
            )
        changes = replace_built_ins() if target is None else replace_rotations(target)
        self.replaced: list[str] = changes.replaced
        self.skipped: dict[str, str] = changes.skipped
        self._restore = changes.restore

    def undo(self) -> None:
        """Also restores modules that imported a replaced function in the meantime."""
        self._restore.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"Replaced {len(self.replaced)}, skipped {len(self.skipped)}"]
        lines += [f"  replaced {name}" for name in self.replaced]
        lines += [f"  skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def patch(target: nn.Layer | ModuleType | None = None) -> Patch:
    """Replaces rotation functions at once, also in modules that imported them, under any name.

    Every model that calls the same functions is affected. A function that is replaced already is
    skipped, and undoing the second patch leaves the first in effect.

    Args:
        target: A model or a module, for the rotation functions that its own code uses. Each is
            replaced only if the fused kernel gives its values and gradients on random inputs.
            With None, Paddle's `fused_rotary_position_embedding` and `fused_partial_rope`.

    Raises:
        TypeError: target is none of these.
        ValueError: target has no function that can be replaced. Nothing has changed.
    """
    return Patch(target)
