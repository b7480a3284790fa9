"""What the compiled code was built for. Paddle has no stable ABI, so any other could crash it."""

import importlib.util
import json
import zlib  # noqa: F401  Imported after Paddle 2.6, it would use Paddle's copy and crash.
from pathlib import Path

FOLDER = Path(__file__).parent


def _describe(version: str, has_cuda: bool) -> str:
    return f"{'paddlepaddle-gpu' if has_cuda else 'paddlepaddle'}=={version}"


def _read() -> dict[str, str]:
    try:
        info: dict[str, str] = json.loads((FOLDER / "build_info.json").read_text())
    except FileNotFoundError:
        raise ImportError(f"fused_rope_paddle in {FOLDER} is not built. Run: make") from None
    wanted = _describe(info["paddle_version"], info["paddle_cuda"] == "ON")
    if importlib.util.find_spec("paddle") is None:
        raise ImportError(f"fused_rope_paddle needs the Paddle it was built for. Install {wanted}")

    import paddle

    # Not is_compiled_with_cuda(), which ROCm builds claim too.
    found = _describe(paddle.version.full_version, str(paddle.version.cuda()) != "False")
    commit = info["paddle_commit"]
    if found == wanted and commit != paddle.version.commit:  # Builds from source are all 0.0.0.
        wanted, found = f"{wanted} at commit {commit}", f"commit {paddle.version.commit}"
    if found != wanted:
        raise ImportError(
            f"fused_rope_paddle was built for {wanted}, but this is {found}. Rebuild it in its "
            "checkout: pip install --force-reinstall --no-deps --no-cache-dir ."
        )
    return info


BUILD_INFO = _read()
HAS_SHARDING_RULES = BUILD_INFO["sharding_rules"] == "ON"
HAS_CUDA = BUILD_INFO["paddle_cuda"] == "ON"
