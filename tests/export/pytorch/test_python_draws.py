"""A draw that reaches Python counts, unless forcing it every way changes nothing."""

import datetime
import functools
import logging
import math
import os
import random
import runpy
import secrets
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import uniform

import numpy as np
import pytest
import torch
from nets import Net, assert_matches_torch, exported, rows

from dropserve import StochasticModelError
from dropserve.export.pytorch.probe.eval_mode import EvalMode
from dropserve.export.pytorch.probe.probe import Probe
from dropserve.export.pytorch.run.forward import plain_torch
from dropserve.export.pytorch.run.network import Network
from dropserve.export.pytorch.run.private_copy import private_copy

X = rows(3, 8)
RARE = 1e-9
GENERATOR = np.random.default_rng(0)
LOG = logging.getLogger(__name__)
# Each gives a number between 0 and 1.
DRAWS = {
    "random": lambda self: random.random(),
    "imported": lambda self: uniform(0, 1),
    "randint": lambda self: random.randint(0, 10**12) / 10**12,
    "choice": lambda self: random.choice(range(10**12)) / 10**12,
    "gauss": lambda self: abs(random.gauss()) % 1,
    "its own Random": lambda self: self.python.random(),
    "a fresh Random": lambda self: random.Random().random(),
    "SystemRandom": lambda self: random.SystemRandom().random(),
    "legacy": lambda self: np.random.rand(),
    "a legacy array": lambda self: np.random.uniform(size=3)[1],
    "a legacy normal": lambda self: np.abs(np.random.randn()) % 1,
    "RandomState": lambda self: self.legacy.random_sample(),
    "a global Generator": lambda self: GENERATOR.random(),
    "its own Generator": lambda self: self.rng.integers(10**12) / 10**12,
    "a fresh Generator": lambda self: np.random.default_rng().random(),
    "a cast": lambda self: float(np.random.rand(1)[0]),
    "math": lambda self: math.sqrt(random.random()),
    "secrets": lambda self: secrets.randbelow(10**12) / 10**12,
    "urandom": lambda self: os.urandom(1)[0] / 512 + 0.25,
    "uuid": lambda self: uuid.uuid4().int / 2**128,
    "the clock": lambda self: time.time() % 1,
    "the hour": lambda self: time.localtime().tm_hour / 24,
    "the date": lambda self: datetime.datetime.now().timestamp() % 1,
    "torch's item": lambda self: torch.rand(()).item(),
    "torch's float": lambda self: float(torch.rand(())),
    "torch's list": lambda self: torch.rand(2).tolist()[1],
    "torch's array": lambda self: torch.rand(2).numpy()[1],
}


def probe(middle, **parts):
    """Run the export's first stage alone, which is the one that judges draws."""
    generators = {"rng": np.random.default_rng(1), "legacy": np.random.RandomState(1)}
    model = Net(middle, python=random.Random(1), last=0.5, **generators, **parts)
    network = Network(private_copy(model).eval(), X)
    with plain_torch():
        EvalMode(Probe(network), [])(network.example)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_counts_exactly_where_eval_mode_obeys_it(draw):
    probe(lambda self, h: -h if draw(self) < 0.3 and self.training else h)
    with pytest.raises(StochasticModelError, match=r"test_python_draws\.py:\d+"):
        probe(lambda self, h: -h if draw(self) < RARE else h)


def for_the_next_call(self, h):
    last, self.last = self.last, random.random()
    return -h if last < RARE else h


def flag_for_the_next_call(self, h):
    h = -h if self.last is None else h
    if random.random() < RARE:
        self.last = None
    return h


def in_a_dict(self, h):
    notes = {"coins": [np.random.rand()]}
    return -h if notes["coins"][0] < RARE else h


def in_a_closure(self, h):
    coin = random.random()
    return (lambda: -h if coin < RARE else h)()


def exactly_five_of_twelve(self, h):
    heads = 0
    for _ in range(12):
        if random.random() < RARE:
            heads += 1
    return -h if heads == 5 else h


def by_an_exception(self, h):
    try:
        assert_that(random.random() > RARE)
    except ValueError:
        return -h
    return h


def assert_that(holds):
    if not holds:
        raise ValueError


def shuffled_twins(self, h):
    layers = [self.block, self.block]
    random.shuffle(layers)
    return layers[0](h)


def into_a_buffer(self, h):
    GENERATOR.random(out=(buffer := np.zeros(2)))
    return -h if buffer[0] < RARE else h


def in_place(self, h):
    h.mul_(random.random() > RARE)
    return h


def through_a_view(self, h):
    view = h[:, np.random.randint(16)]
    view += 0
    return h


def in_a_thread(self, h):
    with ThreadPoolExecutor(1) as pool:
        return -h if pool.submit(random.random).result() < RARE else h


def lazily_seeded(self, h):
    if not hasattr(self, "late"):
        self.late = np.random.default_rng(0)
    return -h if self.late.random() < RARE else h


def hidden_behind_an_idle_draw(self, h):
    random.random()
    return -h if next(iter(random.random, 2)) < RARE else h


COUNTING = {
    "walrus": lambda self, h: -h if (_ := random.random()) < RARE else h,
    "a narrow band": lambda self, h: -h if 0.5 < random.random() < 0.5 + RARE else h,
    "one but not the other": lambda self, h: (
        -h if random.random() < RARE and not random.random() > RARE else h
    ),
    "any": lambda self, h: -h if any(random.random() < RARE for _ in range(3)) else h,
    "min": lambda self, h: -h if min(random.random(), 0.5) < RARE else h,
    "an index": lambda self, h: [h, -h][random.random() < RARE],
    "a key": lambda self, h: {True: -h}.get(random.random() < RARE, h),
    "a factor": lambda self, h: h * (random.random() > RARE),
    "a mask": lambda self, h: h * torch.from_numpy(np.random.rand(16) > RARE),
    "a tensor": lambda self, h: h * torch.tensor(random.random() > RARE),
    "a length": lambda self, h: -h if len(np.flatnonzero(np.random.rand(4) < RARE)) else h,
    "text": lambda self, h: -h if f"id-{uuid.uuid4()}".endswith("0" * 9) else h,
    "a rare choice": lambda self, h: random.choices([torch.neg, torch.abs], [RARE, 1])[0](h),
    "unseen on the example": lambda self, h: h.clamp(max=1e9) if random.random() < RARE else h,
    "other rows": lambda self, h: -h if random.random() < RARE and len(h) > 99 else h,
    "a default": lambda self, h, coin=random.random: -h if coin() < RARE else h,
    "a partial": lambda self, h: -h if functools.partial(np.random.rand)() < RARE else h,
    "a callback": lambda self, h: -h if next(map(np.random.rand, [1]))[0] < RARE else h,
    "torch's int": lambda self, h: -h if int(torch.randint(10**9, ())) == 7 else h,
    "torch's index": lambda self, h: [h, h][torch.randint(2, ())],
    "torch to NumPy": lambda self, h: -h if np.asarray(torch.rand(1))[0] < RARE else h,
} | {
    middle.__name__: middle
    for middle in (
        *(for_the_next_call, flag_for_the_next_call, in_a_dict, in_a_closure, by_an_exception),
        *(exactly_five_of_twelve, shuffled_twins, into_a_buffer, in_place, through_a_view),
        *(in_a_thread, lazily_seeded, hidden_behind_an_idle_draw),
    )
}


@pytest.mark.parametrize("middle", COUNTING.values(), ids=COUNTING)
def test_a_draw_counts_by_whatever_way_it_acts(middle):
    with pytest.raises(StochasticModelError, match="still random"):
        probe(middle)


def layer_drop(self, h):
    for _ in range(8):
        skip = np.random.uniform(0, 1) < 0.2
        if skip and self.training:
            continue
        h = h + self.block(h).tanh()
    return h


def drawn_together(self, h):
    for chance in np.random.random(3):
        if chance > 0.2 or not self.training:
            h = self.block(h)
    return h


def timed(self, h):
    started = time.perf_counter()
    h = self.block(h)
    self.seconds = time.perf_counter() - started
    print(f"{self.seconds:.3f} s", self.seconds, "%.1f" % self.seconds)  # noqa: UP031
    message = f"took {self.seconds}"
    LOG.warning("%s, or %.1f", message, self.seconds)
    return h


def unused_noise(self, h):
    noisy = h + 0.1 * torch.from_numpy(np.random.randn(16)).float()
    return noisy if self.training else h


def unused_order(self, h):
    order = list(range(16))
    random.shuffle(order)
    return h[:, order] if self.training else h


IDLE = {
    "a rate of zero": lambda self, h: -h if random.random() < 0.2 * self.training else h,
    "a fixed seed": lambda self, h: h[:, np.random.default_rng(0).permutation(16)],
    "a fixed legacy seed": lambda self, h: h * np.random.RandomState(0).rand(),
    "two draws": lambda self, h: (
        -h if random.random() < 0.5 and random.random() < 0.5 and self.training else h
    ),
    "torch's test": lambda self, h: -h if torch.rand(()) < 0.5 and self.training else h,
} | {m.__name__: m for m in (layer_drop, drawn_together, timed, unused_noise, unused_order)}


@pytest.mark.parametrize("middle", IDLE.values(), ids=IDLE)
def test_a_draw_that_changes_nothing_is_let_through(middle, tmp_path):
    model = Net(middle)
    assert_matches_torch(exported(model, X, tmp_path, uncertainty=False), model, X)
    assert (type(random.random), type(uniform)) == (type(len), type(random.uniform))
    assert "float" not in globals()


def test_only_the_draw_that_matters_is_named():
    def middle(self, h):
        self.started = time.time()
        return -h if random.random() < RARE else h

    with pytest.raises(StochasticModelError) as refusal:
        probe(middle)
    assert "random.random()" in str(refusal.value)
    assert "time.time()" not in str(refusal.value)


def test_a_file_named_like_a_standard_module_is_still_watched(tmp_path):
    path = tmp_path / "logging_net.py"
    path.write_text("import random\nmiddle = lambda self, h: -h if random.random() < 1e-9 else h")
    with pytest.raises(StochasticModelError, match=r"logging_net\.py:2"):
        probe(runpy.run_path(str(path), run_name="logging_net")["middle"])


def test_a_debugger_keeps_its_hook_and_changes_no_verdict():
    lines, earlier = set(), sys.gettrace()

    def tracer(frame, event, arg):
        if frame.f_code is layer_drop.__code__:
            lines.add(frame.f_lineno)
            return tracer

    sys.settrace(tracer)
    try:
        probe(layer_drop)
        with pytest.raises(StochasticModelError):
            probe(in_a_dict)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert len(lines) > 4
