"""A model that is random in eval mode is refused with its line; a harmless draw is not."""

import logging
import os
import random
import secrets
import time
import uuid

import numpy as np
import pytest
import torch
from nets import Net, assert_matches_torch, exported, operators, rows
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError, StochasticModelError
from dropserve.export import export_model

X = rows(3, 8)
GLOBAL_GENERATOR = np.random.default_rng(0)
CALLS = iter(range(10**9))


def cached_mask(self, h):
    if not hasattr(self, "mask"):
        self.mask = torch.rand(16) > 0.5
    return h * self.mask


def shuffled(self, h):
    order = list(range(16))
    random.shuffle(order)
    return h[:, order]


def through_an_attribute(self, h):
    self.coin = random.random()
    return h * 2 if self.coin < 1e-9 else h


def coin():
    return random.random() < 1e-9


def written_into_a_view(self, h):
    h = h.clone()
    h[:, :2].normal_()
    return h


RANDOM = {
    "dropout": lambda self, h: F.dropout(h, 0.5),
    "rare dropout": lambda self, h: F.dropout(h, 1e-9),
    "a module made in forward": lambda self, h: nn.Dropout(0.1)(h),
    "tiny noise": lambda self, h: h + 1e-12 * torch.randn_like(h),
    "a generator of its own": lambda self, h: h * torch.rand(16, generator=torch.Generator()),
    "a permutation": lambda self, h: h[:, torch.randperm(16)],
    "a distribution": lambda self, h: torch.distributions.Gamma(h.exp(), 1).sample(),
    "gumbel softmax": lambda self, h: F.gumbel_softmax(h),
    "a rare torch branch": lambda self, h: -h if torch.rand(()) < 1e-9 else h,
    "a rare item": lambda self, h: -h if torch.rand(1).item() < 1e-9 else h,
    "a rare list": lambda self, h: -h if torch.rand(1).tolist()[0] < 1e-9 else h,
    "a rare python branch": lambda self, h: -h if random.randrange(10**9) == 7 else h,
    "a helper's branch": lambda self, h: -h if coin() else h,
    "legacy numpy": lambda self, h: -h if np.random.rand() < 1e-9 else h,
    "a global generator": lambda self, h: -h if GLOBAL_GENERATOR.random() < 1e-9 else h,
    "a fresh generator": lambda self, h: -h if np.random.default_rng().random() < 1e-9 else h,
    "secrets": lambda self, h: -h if secrets.randbelow(10**9) == 7 else h,
    "urandom": lambda self, h: -h if os.urandom(8) == bytes(8) else h,
    "the clock": lambda self, h: -h if time.time() < 0 else h,
    "one batch size": lambda self, h: F.dropout(h, 0.5) if len(h) == 1 else h,
    "large batches": lambda self, h: F.dropout(h, 0.5) if h.shape[0] > 40 else h,
    "a cached mask": cached_mask,
    "a shuffle": shuffled,
    "an attribute": through_an_attribute,
    "a view": written_into_a_view,
}


@pytest.mark.parametrize("middle", RANDOM.values(), ids=RANDOM)
def test_a_draw_that_reaches_the_output_is_refused_with_its_line(middle, tmp_path):
    with pytest.raises(StochasticModelError, match=r"test_randomness\.py:\d+"):
        export_model(Net(middle), X, tmp_path / "new" / "bundle")
    assert not list(tmp_path.iterdir())


def test_the_refusal_names_the_module_the_line_and_the_fix(tmp_path):
    model = nn.Sequential(Net(lambda self, h: self.drops[0](h), drops=[nn.Dropout(0.25)]))
    with pytest.raises(StochasticModelError) as refusal:
        export_model(model, X, tmp_path / "bundle")
    for part in ("0.drops.0", "p=0.25", "self.drops[0](h)", "nn.ModuleList", "--strip 0.drops.0"):
        assert part in str(refusal.value)


def test_a_source_that_no_probe_sees_is_caught_by_running_twice(tmp_path):
    with pytest.raises(StochasticModelError, match="two answers"):
        export_model(Net(lambda self, h: h + next(CALLS)), X, tmp_path / "bundle")


def harmless(self, h):
    started = time.perf_counter()
    first, second, third = random.random(), np.random.uniform(), torch.rand(()).item()
    self.request = str(uuid.uuid4())
    _ = torch.randint(5, (2,)) + F.dropout(h, 0.5).sum()
    if self.training and min(first, second, third) < 0:
        return -h
    if random.random() < 0.5 and self.training:
        h = h + 0
    logging.getLogger(__name__).debug("took %s", time.perf_counter() - started)
    return h * (torch.rand(16) < 2) * torch.ones_like(torch.randn(16))


def test_draws_that_cannot_reach_an_output_are_harmless(tmp_path):
    model = Net(harmless)
    assert_matches_torch(exported(model, X, tmp_path, uncertainty=False), model, X)


def counting(self, h):
    self.calls += 1
    return h * 2 if self.calls > 1000 else h


def averaging(self, h):
    self.centre.lerp_(h.mean(0), 1e-7)
    return h - self.centre


def remembering(self, h):
    self.last, last = h[:1].detach(), getattr(self, "last", 0)
    return h + last


@pytest.mark.parametrize(
    ("middle", "name"), [(counting, "calls"), (averaging, "centre"), (remembering, "last")]
)
def test_state_that_changes_later_answers_is_refused(middle, name, tmp_path):
    model = Net(middle, calls=0, centre=nn.Buffer(torch.zeros(16)))
    with pytest.raises(ExportError, match=f"changes its own state.*{name}"):
        export_model(model, X, tmp_path / "bundle")


def test_a_batch_norm_that_eval_misses_is_refused(tmp_path):
    model = Net(lambda self, h: self.norms[0](h), norms=[nn.BatchNorm1d(16)])
    with pytest.raises(ExportError, match=r"own statistics[\s\S]*norms\.0"):
        export_model(model, X, tmp_path / "bundle")


def bookkeeping(self, h):
    self.calls += 1
    self.features = h
    return self.later(self.norm(h))


def test_the_callers_model_and_seed_are_left_as_they_were(tmp_path):
    model = Net(bookkeeping, calls=0, norm=nn.BatchNorm1d(16), drop=nn.Dropout(0.5), rng=random)
    model.later = lambda h: model.drop(h)
    model(X)
    model.norm.eval()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    modes, seed = [m.training for m in model.modules()], torch.get_rng_state()

    report = export_model(model, X, tmp_path / "bundle")

    assert [site.name for site in report.sites] == ["drop"]
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    assert [m.training for m in model.modules()] == modes
    assert model.calls == 1
    assert torch.get_rng_state().equal(seed)


class Rescaling(Net):
    """Dropout as first published: the weights are scaled down on leaving training mode."""

    def train(self, mode=True):
        self.head.weight.data *= 2 if mode else 0.5
        return super().train(mode)


def test_a_model_already_in_eval_mode_is_not_switched_again(tmp_path):
    model = Rescaling(lambda self, h: h).eval()
    answer = exported(model, X, tmp_path).predict(X)["output"]
    np.testing.assert_allclose(answer, model(X).detach(), atol=1e-5)


STRIPPED = {
    "dropout": lambda self, h: F.dropout(h, 0.5),
    "alpha dropout": lambda self, h: F.alpha_dropout(h, 0.5, True),
    "a comparison": lambda self, h: h * (torch.rand(h.shape[0], 1) >= 0.3).float() / 0.7,
    "a floor": lambda self, h: h.div(0.7) * (0.7 + torch.rand(h.shape[0], 1)).floor_(),
    "a bernoulli": lambda self, h: h * torch.empty_like(h).bernoulli_(0.7).div_(0.7),
    "a latent": lambda self, h: h + h.exp() * torch.randn_like(h),
}


@pytest.fixture(scope="module")
def twin_operators(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twin")
    exported(Net(lambda self, h: h), X, folder)
    return operators(folder / "bundle/model.onnx")


@pytest.mark.parametrize("middle", STRIPPED.values(), ids=STRIPPED)
def test_a_stripped_site_is_held_at_its_deterministic_value(middle, twin_operators, tmp_path):
    bundle = exported(Net(middle), X, tmp_path, strip=["model"])
    assert_matches_torch(bundle, Net(lambda self, h: h), X)
    assert bundle.manifest.stripped == ("model",)
    assert operators(tmp_path / "bundle/model.onnx") == twin_operators


def test_a_stripped_selection_is_held_at_its_mean(tmp_path):
    model = Net(lambda self, h: torch.where(torch.rand_like(h) < 0.25, 0.0, h))
    bundle = exported(model, X, tmp_path, strip=["model"])
    assert_matches_torch(bundle, Net(lambda self, h: 0.75 * h), X)


@pytest.mark.parametrize(
    "middle",
    [
        RANDOM["a permutation"],
        RANDOM["a rare python branch"],
        RANDOM["a rare torch branch"],
        lambda self, h: h * torch.rand(16).softmax(0),
    ],
)
def test_a_site_without_a_deterministic_value_cannot_be_stripped(middle, tmp_path):
    with pytest.raises(StochasticModelError, match="no mean to replace it"):
        export_model(Net(middle), X, tmp_path / "bundle", strip=["model"])


def test_stripping_an_unknown_site_lists_the_real_ones(tmp_path):
    model = Net(lambda self, h: self.drop(h), drop=nn.Dropout())
    with pytest.raises(ExportError, match=r"dorp names no site.*: drop"):
        export_model(model, X, tmp_path / "bundle", strip=["dorp"])
