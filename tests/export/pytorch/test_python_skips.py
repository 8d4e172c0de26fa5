"""Skips that Python decides, however they are drawn, are sampled as gates."""

import random
from random import random as coin

import numpy as np
import pytest
import torch
from nets import Net, assert_matches_torch, assert_same_moments, exported, rows, training_draws
from torch import nn
from torch.nn import functional as F
from transformers import BartConfig
from transformers.models.bart.modeling_bart import BartEncoder

from dropserve import StochasticModelError, UncertaintyUnavailableError

X = rows(2, 8)
# Each is true three times in ten.
TOSSES = [
    lambda self: random.random() < 0.3,
    lambda self: coin() >= 0.7,
    lambda self: random.uniform(0, 10) < 3,
    lambda self: self.python.random() < 0.3,
    lambda self: random.choices([True, False], [3, 7])[0],
    lambda self: np.random.rand() < np.float32(0.3),
    lambda self: np.linspace(0, 0.3, 2)[1] > np.random.rand(1)[0],
    lambda self: np.random.uniform(0, 1) > 0.7,
    lambda self: not np.random.binomial(1, 0.7),
    lambda self: np.random.binomial(1, 0.3, 1) == 1,
    lambda self: np.random.choice([0, 1], p=[0.3, 0.7]) == 0,
    lambda self: self.numpy.random() < 0.3,
    lambda self: torch.rand(1).item() < 0.3,
    lambda self: torch.rand(1)[0] < 0.3,
    lambda self: float(torch.rand(())) < 0.3,
]


def blocks(count):
    torch.manual_seed(1)
    return nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(count))


def assert_sampled(model, folder, rates, **options):
    random.seed(0)
    np.random.seed(0)
    bundle = exported(model, X, folder, **options)
    assert_matches_torch(bundle, model, X)
    estimate = bundle.uncertainty(X, samples=1024)["output"]
    gates = [site.noise for site in bundle.manifest.sampler.sites if site.kind == "gate"]
    assert [min(gate.rate, 1 - gate.rate) for gate in gates] == pytest.approx(rates)
    assert_same_moments(estimate, training_draws(model, X))


def each_spelling(self, h):
    for toss, block in zip(TOSSES, self.blocks, strict=True):
        if not (self.training and toss(self)):
            h = h + block(h)
    return h


@pytest.mark.slow
def test_every_spelling_of_a_toss_is_a_gate_of_its_rate(tmp_path):
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    model = Net(each_spelling, blocks=blocks(len(TOSSES)), **generators)
    assert_sampled(model, tmp_path, [0.3] * len(TOSSES))


def huang(self, h):
    for survival, block in zip((0.9, 0.7, 0.6), self.blocks, strict=True):
        h = h.relu()
        if self.training and random.random() > survival:
            continue
        branch = block(h)
        if not self.training:
            branch = branch * survival
        h = h + branch
    return h


def inverted(self, h):
    for rate, block in zip((0.1, 0.3, 0.4), self.blocks, strict=True):
        skip = np.random.rand() < rate
        if skip and self.training:
            continue
        branch = block(h)
        if self.training:
            branch = branch / (1 - rate)
        h = h + branch
    return h


def drawn_at_once(draw):
    def middle(self, h):
        draws = draw()
        for index, (rate, block) in enumerate(zip((0.1, 0.3, 0.4), self.blocks, strict=True)):
            if not self.training or draws[index] > rate:
                h = block(h)
        return h

    return middle


def multiplied(self, h):
    for rate, block in zip((0.1, 0.3, 0.4), self.blocks, strict=True):
        kept = float(random.random() > rate) if self.training else 1 - rate
        h = h + kept * block(h)
    return h


STACKS = {
    "huang": huang,
    "inverted": inverted,
    "multiplied": multiplied,
    "numpy at once": drawn_at_once(lambda: np.random.rand(3)),
    "torch at once": drawn_at_once(lambda: torch.empty(3).uniform_()),
}


@pytest.mark.parametrize("middle", STACKS.values(), ids=STACKS)
def test_a_draw_for_each_layer_keeps_its_rate_and_its_scaling(middle, tmp_path):
    assert_sampled(Net(middle, blocks=blocks(3)), tmp_path, [0.1, 0.3, 0.4])


def test_one_toss_may_skip_two_branches_beside_dropout(tmp_path):
    def middle(self, h):
        print("step", random.randint(0, 99))
        h = self.drop(h)
        if random.random() < 0.2 and self.training:
            return h
        h = h + self.blocks[0](h)
        return h + self.blocks[1](h)

    model = Net(middle, blocks=blocks(2), drop=nn.Dropout(0.2))
    assert_sampled(model, tmp_path, [0.2])


def test_layerdrop_in_a_hugging_face_encoder_is_sampled(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "d_model": 8, "encoder_ffn_dim": 8, "encoder_attention_heads": 2}
    config = BartConfig(encoder_layers=2, encoder_layerdrop=0.3, dropout=0.0, init_std=0.5, **sizes)
    model, ids = BartEncoder(config), torch.tensor([[3, 4, 5], [6, 7, 8]])
    estimate = exported(model, ids, tmp_path).uncertainty(ids, samples=512)["last_hidden_state"]
    with torch.no_grad():
        assert_same_moments(estimate, torch.stack([model(ids)[0] for _ in range(400)]))


def two_thresholds(self, h):
    draw = random.random() if self.training else 1
    for rate, block in zip((0.2, 0.5), self.blocks, strict=True):
        if draw > rate:
            h = h + block(h)
    return h


def random_depth(self, h):
    for block in self.blocks[: random.randint(0, 2) if self.training else 2]:
        h = h + block(h)
    return h


@pytest.mark.parametrize("middle", [two_thresholds, random_depth])
def test_a_draw_with_three_outcomes_is_no_gate(middle, tmp_path):
    bundle = exported(Net(middle, blocks=blocks(2)), X, tmp_path)
    with pytest.raises(UncertaintyUnavailableError, match=r"Python's random +test_python_skips"):
        bundle.uncertainty(X)


def test_a_skip_that_eval_mode_obeys_is_still_refused(tmp_path):
    model = Net(lambda self, h: h if random.random() < 0.2 else h + self.block(h))
    with pytest.raises(StochasticModelError):
        exported(model, X, tmp_path)


def test_a_stripped_skip_leaves_the_other_sites_sampled(tmp_path):
    def middle(self, h):
        h = self.drop(h)
        return h if self.training and random.random() < 0.3 else h + self.block(h)

    bundle = exported(Net(middle, drop=nn.Dropout(0.3)), X, tmp_path, strip=["model"])
    twin = Net(lambda self, h: (h := self.drop(h)) + self.block(h), drop=nn.Dropout(0.3))
    assert_same_moments(bundle.uncertainty(X, samples=1024)["output"], training_draws(twin, X))


@pytest.mark.parametrize("shared", [False, True], ids=["functional", "shared"])
def test_a_skipped_body_may_share_its_dropout_with_the_other_turns(shared, tmp_path):
    def middle(self, h):
        for block in self.blocks:
            if self.training and random.random() < 0.3:
                continue
            branch = block(h)
            h = h + (self.drop(branch) if shared else F.dropout(branch, 0.3, self.training))
        return h

    assert_sampled(Net(middle, blocks=blocks(3), drop=nn.Dropout(0.3)), tmp_path, [0.3] * 3)


def test_a_skip_around_an_activation_is_refused_with_its_line_and_cause(tmp_path):
    def middle(self, h):
        h = h - 1
        return h if self.training and random.random() < 0.3 else (h + self.block(h)).relu()

    bundle = exported(Net(middle), X, tmp_path)
    cause = r"draw at test_python_skips.py:\d+ decides does more than skip.*An activation"
    with pytest.raises(UncertaintyUnavailableError, match=cause):
        bundle.uncertainty(X)


class SkipsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(16, 16)

    def forward(self, x):
        if self.training and random.random() < 0.3:
            return x
        return (x + self.branch(x)).relu()


def test_a_gate_holds_when_the_activation_before_it_is_skipped_too(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), SkipsItself(), SkipsItself())
    assert_sampled(model, tmp_path, [0.3] * 2)
