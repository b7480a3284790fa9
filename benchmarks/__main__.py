"""Times the ops on the GPU beside a device copy and the peers that are installed.

Each result is checked before it is timed. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import json
import subprocess
import sys
from pathlib import Path

import paddle

from benchmarks import memory, norm, rope, torch_gpu
from benchmarks.nvcc import BUILD, ROOT
from benchmarks.results import HEADER, Job, Row
from benchmarks.rope_cases import Case, cases
from benchmarks.rope_peers import Peer, find_peers


def describe_run() -> dict[str, object]:
    def output_of(*command: str) -> str:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    return {
        "card": paddle.device.cuda.get_device_name(),
        "paddle": paddle.version.full_version,
        "nvcc": output_of("nvcc", "--version").splitlines()[-1],
        "commit": output_of("git", "describe", "--always", "--dirty") or None,
    }


def measure_rotation(case: Case, peers: list[Peer]) -> Row:
    problem = rope.Problem(case)
    row = rope.measure(problem)
    for peer in peers if case.with_peers else []:
        row.peers |= peer(problem)
    return row


def main() -> None:
    groups = [*dict.fromkeys(case.group for case in cases()), "norm", "memory"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--paddle-include", type=Path, help="the include folder of Paddle 3.3")
    parser.add_argument("--output", type=Path, default=BUILD, help="a folder for results.json")
    options = parser.parse_args()
    if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() == 0:
        sys.exit("This needs a GPU and a CUDA build of Paddle.")

    peers, missing = ([], {}) if options.no_peers else find_peers(options.paddle_include)
    run = describe_run()
    print(run, *(f"Missing peer, {name}: {why}" for name, why in missing.items()), sep="\n")
    usages = []
    if "memory" in options.groups:  # First, while the allocator's peak is low.
        print(f"Memory, as shares of the bytes of q and k.\n{memory.HEADER}")
        for usage in memory.measure_all():
            print(usage.format(), flush=True)
            usages.append(dataclasses.asdict(usage))
        paddle.device.cuda.empty_cache()

    print(f"Microseconds, and ratios to the speed of the copy.\n{'':8}{HEADER}")
    jobs: list[Job] = [(x.group, functools.partial(measure_rotation, x, peers)) for x in cases()]
    jobs += norm.jobs(with_torch=not options.no_peers and torch_gpu.is_available())
    chosen, rows = [measure for group, measure in jobs if group in options.groups], []
    for number, measure in enumerate(chosen, start=1):
        row = measure()
        print(f"{number:3}/{len(chosen):<3} {row.format()}", flush=True)
        rows.append(dataclasses.asdict(row))
        gc.collect()
        paddle.device.cuda.empty_cache()

    options.output.mkdir(parents=True, exist_ok=True)
    results = run | {"missing": missing, "memory": usages, "rows": rows}
    (options.output / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
