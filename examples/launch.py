"""Runs a module on several ranks of this machine: over NCCL if each can have a GPU, else gloo.

python -m examples.launch 2 examples.train_sharded
"""

from __future__ import annotations

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import paddle


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(ranks: int, module: str, *arguments: str) -> int:
    """Shows rank 0's output, and the other ranks' if one fails. Returns the exit status."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ValueError(f"module must be importable, got {module!r}")
    path = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "GLOG_minloglevel": "2"}
    environment.setdefault("PYTHONWARNINGS", "ignore:No ccache found")
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() >= ranks:
        devices = ["--devices", ",".join(map(str, range(ranks)))]
    else:
        devices = ["--nproc_per_node", str(ranks)]
        # This hides every GPU, yet gives the launcher the device per rank that it insists on.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * ranks)
        environment["PADDLE_DISTRI_BACKEND"] = "gloo"

    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", "paddle.distributed.launch", *devices]
        command += ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", str(free_port())]
        command += ["--log_dir", logs, "--log_level", "ERROR", spec.origin, *arguments]
        status = subprocess.run(command, env=environment, check=False).returncode
        if status != 0:
            for log in sorted(Path(logs).glob("workerlog.*"))[1:]:
                print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
    return status


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(launch(int(sys.argv[1]), *sys.argv[2:]))
