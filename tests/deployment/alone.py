"""Runs saved models as a deployment would: this process never imports fused_rope_paddle.

Each argument is a model's path. Its inputs are in <path>.inputs, and its outputs by each road go to
<path>.outputs.
"""

import pickle
import sys
from pathlib import Path

import onnxruntime
import paddle
import paddle2onnx


def loaded(path, _):
    model = paddle.jit.load(path)
    return lambda x: [y.numpy() for y in paddle.utils.flatten(model(*map(paddle.to_tensor, x)))]


def in_the_predictor(path, weights):
    predictor = paddle.inference.create_predictor(paddle.inference.Config(f"{path}.json", weights))
    return lambda x: [y.numpy() for y in predictor.run([*map(paddle.to_tensor, x)])]


def in_onnxruntime(path, weights):
    paddle2onnx.export(f"{path}.json", weights, f"{path}.onnx", optimize_tool=None)
    session = onnxruntime.InferenceSession(f"{path}.onnx")
    return lambda x: session.run(None, {f"x{i}": array for i, array in enumerate(x)})


if __name__ == "__main__":
    paddle.set_device("cpu")
    roads = [loaded, in_the_predictor, in_onnxruntime]
    for path in sys.argv[1:]:
        print(path, file=sys.stderr, flush=True)  # paddle2onnx aborts without a word on the model.
        weights = f"{path}.pdiparams" if Path(f"{path}.pdiparams").exists() else ""
        calls = pickle.loads(Path(f"{path}.inputs").read_bytes())
        outputs = {road.__name__: [*map(road(path, weights), calls)] for road in roads}
        Path(f"{path}.outputs").write_bytes(pickle.dumps(outputs))
    assert "fused_rope_paddle" not in sys.modules
