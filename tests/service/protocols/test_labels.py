import numpy as np
import pytest
import torch
from serving import LABELS, assert_close, rows

from dropserve import Estimate, InputError
from dropserve.runtime.answers.labels import top_labels
from dropserve.runtime.bundle.manifest import Manifest, Output

X = rows(4)


def top(value, count, shape, **meaning):
    output = Output(name="y", dtype="float32", shape=shape, **meaning)
    return top_labels({"y": value}, Manifest(inputs=(), outputs=(output,)), count)["y"]


def test_top_is_torchs_topk_of_the_softmax(model):
    expected = torch.tensor(model("mlp").predict(X)["output"]).softmax(1).topk(2)
    found = model("mlp").top(X, 2)["output"]
    assert_close(found["probability"], expected.values)
    assert found["label"].tolist() == np.array(LABELS)[expected.indices].tolist()


def test_each_label_keeps_its_own_uncertainty(model):
    estimate = model("mlp").uncertainty(X, 16, return_samples=True)["output"]
    found = model("mlp").top(X, 99, samples=16, return_samples=True)["output"]
    assert (np.diff(found["probability"]) <= 0).all()
    assert_close(found["entropy"], estimate.entropy)
    for row, order in enumerate(found["index"]):
        assert_close(found["variance"][row], estimate.variance[row, order])
        assert_close(found["samples"][:, row], estimate.samples[:, row][:, order])


@pytest.mark.parametrize(("shape", "axis"), [(("batch",), None), (("batch", 1), 1)])
def test_a_single_logit_speaks_of_two_classes(shape, axis):
    meaning = {"task": "classification", "activation": "sigmoid", "labels": ("no", "yes")}
    logits = np.log([1 / 9, 4]).reshape(2, *shape[1:])
    found = top(logits, 5, shape, class_axis=axis, **meaning)
    assert found["label"].tolist() == [["no", "yes"], ["yes", "no"]]
    assert_close(found["probability"], [[0.9, 0.1], [0.8, 0.2]])

    mean = np.array([0.1, 0.8]).reshape(logits.shape)
    estimate = Estimate(np.array([8, 8]), mean, variance=mean / 10, entropy=np.array([0.3, 0.5]))
    found = top(estimate, 1, shape, class_axis=axis, **meaning)
    assert_close(found["probability"], [[0.9], [0.8]])
    assert_close(found["variance"], [[0.01], [0.08]])
    assert_close(found["entropy"], [0.3, 0.5])


def test_pixels_are_ranked_along_their_class_axis_and_activated_once():
    p = torch.rand(2, 4, 3, 3, generator=torch.Generator().manual_seed(0)).softmax(1).numpy()
    meaning = {"task": "classification", "activation": "softmax", "activated": True}
    found = top(p, 1, ("batch", 4, 3, 3), class_axis=1, **meaning)
    assert_close(found["probability"], p.max(1, keepdims=True))
    assert_close(found["index"], p.argmax(1, keepdims=True))


def test_top_needs_probabilities(model):
    with pytest.raises(InputError, match="needs probabilities"):
        model("centred").top(X)
    with pytest.raises(InputError, match="ranks by the mean"):
        model("mlp").top(X, fields=["variance"])
