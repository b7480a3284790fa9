"""Runs the steps in child processes, so that a crash or a hang is one more line of the report."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import __version__

FOLDER = Path(__file__).parents[1]
PATIENCE_SECONDS = 120  # A child takes a few seconds unless it hangs.
LOG_LINES = 40

# The child reports each step in a file, because Paddle writes to stdout and stderr.
CHILD = """
import json, sys, zlib  # See _build_info.py for zlib.
def tell(*event):
    with open(sys.argv[1], "a") as events:
        print(json.dumps(event), file=events)
tell("begin", "import paddle")
import paddle
tell("begin", "import fused_rope_paddle")
from fused_rope_paddle._self_check import steps
steps.main(tell, *sys.argv[2:])
tell("begin", "exit")
"""


@dataclasses.dataclass
class Outcome:
    lines: list[str] = dataclasses.field(default_factory=list)
    devices: list[str] = dataclasses.field(default_factory=list)
    passed: bool = True


def report() -> bool:
    """Prints the report, and returns whether every step that could run has passed."""
    print(*versions(), sep="\n", flush=True)
    setup = run_steps("")
    print(*setup.lines, sep="\n", flush=True)
    passed = setup.passed
    with ThreadPoolExecutor(len(setup.devices) or 1) as pool:
        for outcome in pool.map(run_steps, setup.devices):
            print(*outcome.lines, sep="\n", flush=True)
            passed &= outcome.passed
    print(f"Self-check {'passed' if passed else 'FAILED'}")
    return passed


def versions() -> list[str]:
    """Reads them from files, since importing may be what fails."""
    paddles = sorted(
        f"{x.name} {x.version}"
        for x in importlib.metadata.distributions()
        if (x.metadata["Name"] or "").startswith("paddlepaddle")
    )
    lines = [
        f"fused_rope_paddle {__version__}, in {FOLDER}",
        f"Python {platform.python_version()}, on {platform.platform()}",
        f"Installed: {', '.join(paddles) or 'no distribution of Paddle'}",
    ]
    with contextlib.suppress(FileNotFoundError):  # The import will say that it is not built.
        info = json.loads((FOLDER / "build_info.json").read_text())
        kernels = f"{info['cuda_architectures']}, by nvcc {info['nvcc_version']}"
        rules = "built in" if info["sharding_rules"] == "ON" else "none; they need Paddle 3.1"
        lines += [
            f"Built for Paddle {info['paddle_version']}, commit {info['paddle_commit'][:10]}",
            f"CUDA architectures: {kernels if info['paddle_cuda'] == 'ON' else 'none'}",
            f"Sharding rules: {rules}",
        ]
    return lines


def run_steps(device: str) -> Outcome:
    """Checks one device. An empty name checks the imports, and lists the devices."""
    outcome, done = Outcome(), list[str]()
    while True:
        events, ending, log = run_child(device, *done)
        running = "start Python"
        for kind, text in events:
            if kind == "begin":
                running = text
            elif kind == "device":
                outcome.devices.append(text)
            elif kind == "note":
                outcome.lines.append(text)
            else:
                outcome.lines.append(f"  {running:28}{text}")
                outcome.passed &= kind != "failed"
                done.append(running)
        if not ending:
            return outcome
        outcome.lines += [f"  {running:28}{ending}", textwrap.indent(log, "    | ")]
        outcome.passed = False
        if not device or running.startswith(("start", "import", "exit")):
            return outcome
        done.append(running)  # Another child takes the steps that are left.


def run_child(*arguments: str) -> tuple[list[list[str]], str, str]:
    """Returns its events, how it ended (empty if normally), and the end of its output."""
    with tempfile.TemporaryDirectory() as scratch:
        events, log = Path(scratch, "events"), Path(scratch, "log")
        events.touch()
        command = [sys.executable, "-X", "faulthandler", "-c", CHILD, str(events), *arguments]
        try:
            with log.open("w") as output:
                child = subprocess.run(
                    command, stdout=output, stderr=output, timeout=PATIENCE_SECONDS
                )
            ending = _ending(child.returncode)
        except subprocess.TimeoutExpired:
            ending = f"HUNG, and was stopped after {PATIENCE_SECONDS} seconds"
        told = [json.loads(line) for line in events.read_text().splitlines()]
        return told, ending, "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES:])


def _ending(status: int) -> str:
    if status < 0:
        return f"CRASHED: {signal.strsignal(-status)}"
    return f"FAILED with exit status {status}" if status else ""
