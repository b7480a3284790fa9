"""Times the ops beside a copy and the peers that are installed, and holds them to their targets.

Each result is checked before it is timed. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.metadata
import os
import random
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import paddle

import fused_rope_paddle
from benchmarks import (
    append,
    cpu,
    gpu,
    host,
    kernel_peers,
    memory,
    models,
    named,
    problem,
    sweep,
    targets,
    torch_peers,
)
from benchmarks.nvcc import BUILD, ROOT
from benchmarks.records import DIRECTIONS, Job, Results, Row, file_name

# In the order of a run. Memory is first, while the allocator's peak is low. Groups with many short
# launches come late, when the peers' builds have left the host idle.
GPU_GROUPS = ["memory", *named.GROUPS, "append", "models", "sweep"]
HOST_GROUPS = ["host", "cpu"]


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=GPU_GROUPS + HOST_GROUPS, help="a GPU's, else the host's")
    add("--seed", type=int, default=random.randrange(10**6), help="of the random shapes")
    add("--draws", type=int, default=60, help="of the group models")
    add("--sweep-draws", type=int, default=20, help="of each kind of shape in the sweep")
    add("--no-peers", action="store_true")
    add("--paddle-include", type=Path, help="the include folder of Paddle 3.3")
    add("--commit", help="to record, where the tree is a copy without git")
    add("--output", type=Path, default=BUILD, help="the folder whose files of results to update")
    options = parser.parse_args(arguments)
    options.groups = options.groups or (GPU_GROUPS if gpu.is_available() else HOST_GROUPS)
    if not gpu.is_available() and not {*options.groups} <= {*HOST_GROUPS}:
        parser.error(f"without a GPU and a CUDA build of Paddle, the groups are {HOST_GROUPS}")
    return options


def _output_of(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def describe_run(options: argparse.Namespace) -> dict[str, object]:
    return {
        "commit": options.commit or _output_of("git", "describe", "--always", "--dirty") or None,
        "version": fused_rope_paddle.__version__,
        "Paddle": paddle.version.full_version,
    }


def describe_card(options: argparse.Namespace) -> dict[str, object]:
    run = {
        "card": paddle.device.cuda.get_device_name(),
        "nvcc": re.findall(r"release ([\d.]+)", _output_of("nvcc", "--version"))[0],
        "seed": options.seed,
    }
    for peer, package in [("PyTorch", "torch"), ("FlashInfer", "flashinfer-python")]:
        for found in () if options.no_peers else importlib.metadata.distributions(name=package):
            run.setdefault(peer, found.version)
    return run


def card_stages(options: argparse.Namespace) -> Iterator[tuple[str, Iterable[Job]]]:
    """Each is a group, or a kind of peer, which adds to the rows of the groups before it."""
    entries = {
        "models": [*models.entries(options.seed, options.draws)],
        **{group: [*make()] for group, make in named.GROUPS.items()},
        "sweep": [*sweep.entries(options.seed, options.sweep_draws)],
    }
    jobs = {"memory": [*memory.jobs()], "append": [*append.jobs()]}
    for group, own in entries.items():
        jobs[group] = [Job(group, x.name, functools.partial(problem.measure, x.work)) for x in own]
    chosen = {group: entries.get(group, []) for group in GPU_GROUPS if group in options.groups}
    peers: dict[str, Iterable[Job]] = {}
    if not options.no_peers:  # They get ready in the background.
        peers["Paddle and FlashInfer"] = kernel_peers.jobs(chosen, options.paddle_include)
        peers["PyTorch"] = torch_peers.jobs(chosen)
    yield from ((group, jobs[group]) for group in chosen if group != "sweep")
    yield from peers.items()
    if "sweep" in chosen:
        yield "sweep", jobs["sweep"]


def run_job(job: Job, results: Results) -> bool:
    """Returns whether it succeeded."""
    try:
        figures = job.measure()
    except Exception as error:  # One row's failure must not cost a run the others.
        traceback.print_exc()
        results.add_failure(job, f"{type(error).__name__}: {error}"[:300])
        print(f"FAILED {job.name}", flush=True)
        return False
    results.add(job, figures)
    row = Row(job.group, job.name, figures)
    cells = [f"{figures[x]:7.1f} {ratio:5.3f}" for x in DIRECTIONS if (ratio := row.of_copy(x))]
    cells = cells or [f"{key} {value:.4g}," for key, value in figures.items()]
    print(f"{' '.join(cells):27}  {job.name}", flush=True)
    return True


def run_stages(
    stages: Iterable[tuple[str, Iterable[Job]]], results: Results, run: dict[str, object]
) -> list[str]:
    """Returns the rows that failed."""
    print(f"\n{run}\nMicroseconds and the ratio to a copy's speed, forward and then backward.")
    failed, seconds = [], {}
    for title, jobs in stages:
        print(f"\n{title}", flush=True)
        start = time.perf_counter()
        if title in GPU_GROUPS + HOST_GROUPS:
            jobs = list(jobs)
            results.begin(title, run, [job.name for job in jobs])
        for job in jobs:
            if not run_job(job, results):
                failed.append(f"{title}: {job.name}")
            gc.collect()  # Tensors may be in cycles.
            gc.freeze()  # So that the next collection looks only at what its row made.
        seconds[title] = round(time.perf_counter() - start, 1)
        print(f"{title} took {seconds[title]} s", flush=True)
    print(f"\nSeconds: {seconds}", *targets.verdicts(results), f"Wrote {results.path}", sep="\n")
    return failed


def main(arguments: list[str]) -> int:
    options, failed = parse_options(arguments), []
    if {*options.groups} & {*GPU_GROUPS}:
        run = describe_run(options) | describe_card(options)
        results = Results(options.output / file_name(str(run["card"])))
        failed += run_stages(card_stages(options), results, run)
    if {*options.groups} & {*HOST_GROUPS}:
        paddle.set_device("cpu")
        run = describe_run(options) | {"cores": len(os.sched_getaffinity(0))}
        stages = [x for x in [("host", host.jobs()), ("cpu", cpu.jobs())] if x[0] in options.groups]
        failed += run_stages(stages, Results(options.output / "host.json"), run)
    for row in failed:
        print(f"FAILED {row}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
