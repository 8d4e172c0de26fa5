"""Stopping a run, and giving back its memory."""

import numpy as np
import onnx
import psutil
import pytest

from dropserve.runtime.bundle.onnx_file import Graph
from dropserve.runtime.engine.session import Session, Stop

ATTENTION = """<ir_version: 10, opset_import: ["": 21]> g(float[n, 8] x) => (float[n, 8] y) {
    keys = Transpose(x)  scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, x)
}"""


@pytest.fixture
def session():
    return Session(Graph(onnx.parser.parse_model(ATTENTION)), threads=1)


@pytest.mark.parametrize("method", ["run", "run_bound"])
def test_a_stopped_run_times_out_and_leaves_the_session_whole(session, method):
    feeds, stop = {"x": np.ones((4, 8), np.float32)}, Stop()
    stop.set()
    with pytest.raises(TimeoutError):
        getattr(session, method)(feeds, stop)
    np.testing.assert_allclose(session.run(feeds, Stop())[0], 1)


def test_release_returns_a_large_runs_memory(session):
    process = psutil.Process()
    session.run({"x": np.ones((4, 8), np.float32)})
    idle = process.memory_info().rss
    session.run({"x": np.ones((6000, 8), np.float32)})
    held = process.memory_info().rss - idle
    session.release()
    assert process.memory_info().rss - idle < held / 4
