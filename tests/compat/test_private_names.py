"""The names that Paddle does not promise to keep: they are used under _compat/ alone, and exist."""

import ast
import importlib
import inspect
import re

import paddle
import pytest
from paddle.base import core, framework
from paddle.base.dygraph import base as dygraph
from paddle.jit.dy2static.program_translator import StaticFunction

from fused_rope_paddle._build_info import FOLDER
from tests.support.helpers import IS_3

RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"
TRACER = framework._dygraph_tracer()
AMP_STATE = core._get_amp_attrs() if IS_3 else TRACER
OWNERS = {
    "_C_ops": paddle,
    "_HPRecomputeFunction": importlib.import_module(f"{RECOMPUTE}_hybrid"),
    "_amp_dtype": AMP_STATE,
    "_amp_level": AMP_STATE,
    "_bump_inplace_version": paddle.Tensor,
    "_current_expected_place": framework,
    "_dygraph_call_func": paddle.nn.Layer,
    "_forward_post_hooks": paddle.nn.Layer(),
    "_forward_pre_hooks": paddle.nn.Layer(),
    "_dygraph_tracer": framework,
    "_full_name_scope": framework,
    "_get_amp_attrs": core if IS_3 else None,
    "_get_amp_op_list": core if hasattr(core, "_get_amp_op_list") else AMP_STATE,
    "_global_parameter_recorder": None,  # tests/distributed/reordered.py needs it.
    "_is_initialized": paddle.Tensor,
    "_is_shared_buffer_with": paddle.Tensor,
    "_local_value": paddle.Tensor,
    "_perform_call": StaticFunction.__subclasses__()[0],
    "_recompute_without_reentrant": importlib.import_module(RECOMPUTE),
    "_run_custom_op": core.eager,
    "_to_static_mode_guard_": None if hasattr(dygraph, "to_static_mode_guard") else dygraph,
    "_use_promote": AMP_STATE,
}
OURS = ("self", "other", "rope", "sys")  # Variables that never hold an object of Paddle's.
INNER_MODULES = re.compile(r"paddle\.(base|framework|jit\.(dy2static|sot|marker))|import.* base\b")


def private_names_in(path):
    """Attributes of anything that is not ours, and strings that could name one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in OURS:
            name = node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            if getattr(node.args[0], "id", None) in OURS:
                continue
            name = str(getattr(node.args[1], "value", ""))
        else:
            continue
        is_a_named_tuples = name in ("_replace", "_make")
        if name.startswith("_") and not name.endswith("__") and not is_a_named_tuples:
            yield name


def test_all_are_listed_here_and_used_nowhere_else():
    inside = set(FOLDER.glob("_compat/*.py"))
    assert {name for path in inside for name in private_names_in(path)} == {*OWNERS}
    migration = FOLDER / "_rope/migration.py"  # It reads the private names of our old releases.
    for path in set(FOLDER.rglob("*.py")) - inside - {migration}:
        assert not [*private_names_in(path)], path
        assert not INNER_MODULES.search(path.read_text()), path


@pytest.mark.parametrize("name", [name for name, owner in OWNERS.items() if owner is not None])
def test_this_paddle_has_it(name):
    assert hasattr(OWNERS[name], name)


def test_static_differentiation_goes_through_the_functions_that_we_wrap():
    from paddle.autograd import ir_backward
    from paddle.base import backward

    assert "core.call_vjp(" in inspect.getsource(ir_backward)
    assert "core.get_grad_op_desc(" in inspect.getsource(backward)


def test_a_static_functions_frame_has_the_locals_that_we_read():
    for function in StaticFunction.__subclasses__():
        assert [*inspect.signature(function._perform_call).parameters] == ["self", "args", "kwargs"]
