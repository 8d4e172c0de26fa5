"""The private names of torch that an export sets or falls back from, and so would not miss."""

import pytest
from nets import Net, assert_matches_torch, exported, rows
from torch import nn

from dropserve import ExportError
from dropserve.export.pytorch.capture import translation
from dropserve.export.pytorch.run.private_copy import private_copy

X = rows(3, 8)
USUAL = {
    "convolutions": lambda: nn.Sequential(
        *(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, 3)),
    ),
    "attention": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    ),
}


def forbidden(program):
    pytest.fail("The other way of translating was taken.")


@pytest.mark.parametrize("build", USUAL.values(), ids=USUAL)
def test_usual_networks_are_translated_the_quick_way(build, monkeypatch, tmp_path):
    monkeypatch.setattr(translation, "_whole", forbidden)
    model = build()
    bundle = exported(model, X, tmp_path)
    assert_matches_torch(bundle, model, X)
    assert bundle.manifest.sampler


def written_through_a_view(self, h):
    h[:, :4].mul_(2)
    return h


def test_any_other_is_left_to_torch(monkeypatch, tmp_path):
    whole, programs = translation._whole, []
    monkeypatch.setattr(translation, "_whole", lambda p: programs.append(p) or whole(p))
    model = Net(written_through_a_view)
    assert_matches_torch(exported(model, X, tmp_path), model, X)
    assert programs


def test_a_module_compiled_in_place_is_copied_without_its_compiler():
    model = nn.Linear(8, 3)
    model.compile(backend=lambda *traced: pytest.fail("The compiler ran."))
    assert model._compiled_call_impl is not None
    assert private_copy(model)(X).equal(model.forward(X))


def test_the_line_that_fixes_an_axis_is_still_found(tmp_path):
    with pytest.raises(ExportError, match=r"holds only for batch.*\n  test_torch_internals\.py"):
        exported(Net(lambda self, h: h * int(h.shape[0])), X, tmp_path)


def test_a_size_test_still_carries_the_users_line(tmp_path):
    with pytest.raises(ExportError, match=r"another path.*\n  test_torch_internals\.py"):
        exported(Net(lambda self, h: -h if h.shape[0] > 20 else h), X, tmp_path)


def test_a_state_dict_still_keeps_its_versions_where_we_put_them():
    assert nn.BatchNorm1d(2).state_dict()._metadata[""] == {"version": 2}
