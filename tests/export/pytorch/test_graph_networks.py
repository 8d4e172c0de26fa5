"""Networks whose rows are the nodes of one graph."""

import warnings
from unittest.mock import patch

import pytest
import torch
from nets import assert_matches_torch, assert_same_moments, exported, rows, training_draws
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError, InputError

# PyG 2.8 scripts two classes as it is imported, and torch 2.16 has no `jit.script`.
with (
    patch("torch.jit.script", lambda kind: kind, create=True),
    warnings.catch_warnings(action="ignore"),
):
    from torch_geometric.nn import GCNConv, MeanAggregation, SAGEConv
    from torch_geometric.utils import dropout_edge

SPECS = ["x:float32[nodes,4]", "edge_index:int64[2,edges]"]


def graph(nodes, edges):
    generator = torch.Generator().manual_seed(nodes)
    return rows(nodes, 4), torch.randint(nodes, (2, edges), generator=generator)


class TwoLayers(nn.Module):
    def __init__(self, kind, edge_rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.edge_rate = kind(4, 8), kind(8, 3), edge_rate

    def forward(self, x, edge_index):
        edge_index, _ = dropout_edge(edge_index, self.edge_rate, training=self.training)
        h = F.dropout(self.first(x, edge_index).relu(), 0.4, self.training)
        return self.second(h, edge_index)


NETWORKS = {
    "gcn": lambda: TwoLayers(GCNConv),
    "sage": lambda: TwoLayers(SAGEConv, edge_rate=0.3),
}


@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
def test_a_graph_network_exports_and_each_node_draws_its_own_mask(build, tmp_path):
    model, other = build(), graph(7, 25)
    bundle = exported(model, graph(12, 30), tmp_path, inputs=SPECS)
    assert not bundle.manifest.batchable
    assert_matches_torch(bundle, model, *other)
    assert_matches_torch(bundle, model, *graph(300, 900))
    estimate = bundle.uncertainty(other, samples=1024)["output"]
    assert_same_moments(estimate, training_draws(model, *other, count=600))
    for stray in (7, -1):
        with pytest.raises(InputError):
            bundle.predict((other[0], torch.tensor([[0, 1], [2, stray]])))


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = MeanAggregation()

    def forward(self, x, graphs):
        return self.pool(x, graphs)


def test_a_failure_inside_the_library_names_the_users_line_and_the_layer(tmp_path):
    where = r"test_graph_networks\.py:\d+ +return self\.pool[\s\S]*in pool \(MeanAggregation\)"
    with pytest.raises(ExportError, match=where):
        exported(Pooling(), (rows(4, 3), torch.tensor([0, 0, 1, 1])), tmp_path)
