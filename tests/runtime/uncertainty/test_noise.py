"""Properties of the noise, and of the plans that feed it to the graph."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dropserve.runtime.bundle.manifest import Noise, Site
from dropserve.runtime.uncertainty.noise import Block, Ensemble
from dropserve.runtime.uncertainty.plan import feed_name, plan, spans, split_count

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
rates = st.floats(0.01, 0.99)
seeds = st.integers(0, 2**64 - 1)


def site(rate, shape=(1,), width=1):
    noise = Noise(law="bernoulli", a=0, b=1, rate=rate)
    return Site(name="", operator="", source="", noise=noise, shape=shape, width=width)


@quick
@given(rates, st.integers(2, 500), seeds)
def test_a_gate_drops_as_often_as_expected_to_within_one(rate, samples, seed):
    assert abs(Ensemble([site(rate)], samples, seed).gates[0].sum() - rate * samples) < 1


@quick
@given(rates, st.integers(2, 32), seeds)
def test_each_unit_and_each_sample_of_a_table_drop_as_often_as_expected(rate, samples, seed):
    mask = site(rate, (50,))
    dropped = Block(Ensemble([mask], samples, seed), 0).table(mask.noise) == 0
    assert np.all(np.abs(dropped.sum(axis=1) - rate * samples) < 1)
    assert np.all(np.abs(dropped.sum(axis=0) - rate * len(dropped)) < 1)


@quick
@given(st.integers(1, 3000), st.integers(1, 9), seeds)
def test_a_longer_axis_keeps_the_noise_of_the_shorter(length, extra, seed):
    ensemble = Ensemble([site(0.5, (None, 3, None))], 8, seed)
    longer = ensemble.values(0, 5, (length + extra, 3, 2 + extra))
    np.testing.assert_array_equal(longer[:length, :, :2], ensemble.values(0, 5, (length, 3, 2)))


def test_sites_and_units_are_independent_over_seeds():
    sites = [site(0.3), site(0.3), site(0.3, (4,)), site(0.3, (None, None))]
    shapes = [(1,), (1,), (4,), (2, 2)]
    draws = np.array(
        [
            np.concatenate([ensemble.values(k, 1, s).ravel() for k, s in enumerate(shapes)])
            for ensemble in (Ensemble(sites, 4, seed) for seed in range(1500))
        ]
    )
    np.testing.assert_allclose(draws.mean(axis=0), 0.7, atol=0.05)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(10), atol=0.11)


@quick
@given(
    st.lists(
        st.builds(site, rates, st.sampled_from([(1,), (1,), (3,)]), st.integers(1, 9)),
        min_size=1,
        max_size=6,
    ),
    st.integers(2, 80),
    st.integers(0, 200),
    seeds,
)
def test_a_plan_gives_every_sample_its_own_noise_once_within_the_budget(
    sites, samples, budget, seed
):
    ensemble = Ensemble(sites, samples, seed)
    widths = [site.width for site in sites[: split_count(sites)]]
    chunks = [chunk for span in spans(ensemble) for chunk in plan(ensemble, span, budget, widths)]
    assert sorted(np.concatenate([chunk.samples for chunk in chunks])) == list(range(samples))
    for chunk in chunks:
        assert chunk.width <= budget or len(chunk.counts) == 1
        paths = np.repeat(np.arange(len(chunk.counts)), chunk.counts)
        for k in reversed(range(len(sites))):
            expected = ensemble.values(k, chunk.samples[-1], sites[k].shape)
            np.testing.assert_array_equal(chunk.feeds[feed_name(k, "value")][paths[-1]], expected)
            if k < split_count(sites):
                paths = chunk.feeds[feed_name(k, "parent")][paths]


def test_samples_that_agree_on_their_gates_share_a_path():
    ensemble = Ensemble([site(0.1), site(0.2), site(0.3)], 1000, 0)
    (chunk,) = plan(ensemble, range(1000), budget=100)
    assert [len(chunk.feeds[feed_name(k, "parent")]) for k in range(3)] == [2, 4, 8]
