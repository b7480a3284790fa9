"""The same bits on every run, and right results from threads, streams and forked workers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from tests.support.every_op import OPS, Case
from tests.support.helpers import IS_3, run_python, tensor, values

SEQ = 2100  # Enough for the CPU kernels to start threads of their own.


@pytest.mark.parametrize("op", OPS)
def test_every_run_gives_the_same_bits(device, rng, op):
    case = Case(rng, op, SEQ)
    runs = {b"".join(x.numpy().tobytes() for x in case.run()) for _ in range(4)}
    assert len(runs) == 1


def test_several_threads(device, rng):
    cases = [Case(rng, op, seq) for seq in (3, 40, SEQ) for op in OPS]

    def work(case):
        paddle.set_device(device)
        inputs = [x.detach() for x in case.inputs()]  # With no gradient, calls release the GIL.
        return [case.call(*inputs) for _ in range(5)], case.run()

    with ThreadPoolExecutor(6) as pool:
        for case, (outputs, with_gradient) in zip(cases, pool.map(work, cases), strict=True):
            case.check(with_gradient)
            for out in outputs:
                np.testing.assert_array_equal(out, with_gradient[0])


FIRST_CALLS = """
import builtins, faulthandler, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, paddle
from tests.support.every_op import OPS, Case

paddle.set_device("cpu")
cases = [Case(np.random.default_rng(0), op, 3) for op in OPS]
together, plain_import = threading.Barrier(len(cases)), builtins.__import__

def slow_import(*arguments, **keywords):  # Any hook written in Python may give up the GIL.
    time.sleep(0.01)
    return plain_import(*arguments, **keywords)

def work(case):
    paddle.set_device("cpu")
    together.wait()
    return case.run()

faulthandler.dump_traceback_later(60, exit=True)
builtins.__import__ = slow_import
with ThreadPoolExecutor(len(cases)) as pool:
    results = list(pool.map(work, cases))
builtins.__import__ = plain_import
for case, each in zip(cases, results):
    case.check(each)
print(len(results))
"""


def test_the_first_calls_of_a_process_come_from_several_threads():
    assert int(run_python("-c", FIRST_CALLS)) == len(OPS)


@pytest.mark.gpu
@pytest.mark.skipif(
    not IS_3 and not any(paddle.get_flags("FLAGS_use_system_allocator").values()),
    reason="the pool of Paddle 2.6 hands a stream memory that another is still using",
)
def test_several_streams(rng):
    cases = [Case(rng, op, SEQ) for op in OPS * 2]
    streams, results = [paddle.device.Stream() for _ in cases], []
    inputs = [case.inputs() for case in cases]
    paddle.device.synchronize()
    for case, stream, each in zip(cases, streams, inputs, strict=True):
        with paddle.device.stream_guard(stream):
            results.append(case.run(each))
    paddle.device.synchronize()
    for case, each in zip(cases, results, strict=True):
        case.check(each)


class Outputs(paddle.io.Dataset):
    def __init__(self, cases):
        self.cases = cases

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, index):
        case = self.cases[index]
        return case.call(tensor(case.x), tensor(case.vector)).numpy()


def test_forked_data_loader_workers(rng):
    cases = [Case(rng, op, SEQ) for op in OPS]
    in_parent = [case.run() for case in cases]  # A pool of threads would now be lost in the fork.
    loader = paddle.io.DataLoader(
        Outputs(cases), batch_size=None, num_workers=2, use_shared_memory=False, timeout=120
    )
    for case, results, out in zip(cases, in_parent, loader, strict=True):
        case.check(results)
        np.testing.assert_array_equal(values(out), values(results[0]))
