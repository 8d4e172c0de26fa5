"""A failure is laid at the right door: the model's, with its line, or ours."""

import runpy

import pytest
from nets import Net, exported, rows
from torch import nn

from dropserve import ExportError, UncertaintyUnavailableError

X = rows(3, 8)


@pytest.mark.parametrize(
    "step",
    ["drafting.sampler.build_sampler", "pytorch.marking.find_sites", "pytorch.marking.replay"],
)
def test_a_bug_of_ours_is_not_passed_off_as_no_uncertainty(step, monkeypatch, tmp_path):
    monkeypatch.setattr(f"dropserve.export.{step}", lambda *arguments: {}["lost"])
    with pytest.raises(ExportError, match=r"dropserve failed.*KeyError"):
        exported(Net(lambda self, h: self.drop(h), drop=nn.Dropout()), X, tmp_path)
    assert not list(tmp_path.iterdir())


class Frozen(Net):
    def train(self, mode=True):
        if mode:
            raise NotImplementedError("for inference only")
        return super().train(mode)


def test_a_model_that_cannot_train_exports_without_uncertainty(tmp_path):
    bundle = exported(Frozen(lambda self, h: h), X, tmp_path)
    with pytest.raises(UncertaintyUnavailableError, match=r"inference only\n  test_failures\.py"):
        bundle.uncertainty(X)


def test_the_users_line_is_named_whatever_its_path(tmp_path):
    path = tmp_path / "onnx" / "to_onnx.py"
    path.parent.mkdir()
    path.write_text("def middle(self, h):\n    return h if h.sum() > 0 else -h\n")
    with pytest.raises(ExportError, match=r"steer Python.*\n  to_onnx\.py:2"):
        exported(Net(runpy.run_path(str(path))["middle"]), X, tmp_path)
