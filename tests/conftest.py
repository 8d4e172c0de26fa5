"""Choose today's share of the slow tests."""

import os
from datetime import date

import pytest

# Two workers that each take every core slow each other several times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")

USUAL_SECONDS = 30


def pytest_addoption(parser):
    parser.addoption("--seconds", type=int, help="run only as many slow tests as fit in this time")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each day begins one test later, so that every test that can fit gets its turn."""
    if (left := config.getoption("seconds")) is None or not items:
        return
    first, chosen = date.today().toordinal() % len(items), []
    for item in items[first:] + items[:first]:
        slow = item.get_closest_marker("slow")
        if (seconds := slow.kwargs.get("seconds", USUAL_SECONDS) if slow else 0) <= left:
            chosen.append(item)
            left -= seconds
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen
