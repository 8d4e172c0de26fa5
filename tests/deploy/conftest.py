import shutil

import pytest
import torch
from serving import FEATURES, rows

import dropserve
from dropserve.export import export_model
from dropserve.models import MLP


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """A folder as users leave it: two bundles, beside things that are none."""
    folder = tmp_path_factory.mktemp("bundles")
    torch.manual_seed(0)
    export_model(MLP(FEATURES, 3, width=16, blocks=1), rows(2), folder / "mlp")
    shutil.copytree(folder / "mlp", folder / "lr=0.1 copy")
    (folder / "notes").mkdir()
    (folder / "mlp-request.json").write_text("{}")
    return folder


@pytest.fixture(scope="session")
def mlp(bundles):
    return dropserve.load(bundles / "mlp", "cpu", threads=1)


@pytest.fixture
def scratch(tmp_path):
    """For environments, which are too large to leave behind."""
    yield tmp_path
    shutil.rmtree(tmp_path)
