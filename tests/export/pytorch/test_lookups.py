"""A bundle refuses an index exactly where torch does."""

import numpy as np
import onnx
import pytest
import torch
from nets import exported
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from torch.nn import functional as F

from dropserve import InputError

EXAMPLE = torch.tensor([[1, 2, 3], [2, 1, 1], [1, 3, 2]])
# Each takes three columns.
WAYS = {
    "columns": lambda m, x: m.small(x[:, 0]) + m.large(x[:, 2]),
    "unbound": lambda m, x: sum(map(m.large, x.unbind(1))),
    "chosen": lambda m, x: m.small(x[:, [2, 0]]).sum(1),
    "transposed": lambda m, x: m.small(x.T.contiguous()[1]),
    "offsets": lambda m, x: m.large(x + torch.tensor([0, 2, 4])).sum(1),
    "from one": lambda m, x: m.small(x - 1).sum(1),
    "two tables": lambda m, x: m.large(x).sum(1) + m.small(x[:, 1]),
    "one hot": lambda m, x: F.one_hot(x[:, 1], 4).float(),
    "selected": lambda m, x: m.small.weight.index_select(0, x[:, 0]),
    "indexed": lambda m, x: m.small.weight[x[:, 1]],
    "clamped": lambda m, x: m.small(x.clamp(0, 4)).sum(1),
    "clamped in place": lambda m, x: m.small(x.clone().clamp_(0, 4)).sum(1),
    "clamped into a copy": lambda m, x: m.small(torch.clamp(x, 0, 4, out=x.clone())).sum(1),
    "yes or no": lambda m, x: m.small(x.bool().long()).sum(1),
}


class Table(nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.small, self.large, self.way = nn.Embedding(5, 4), nn.Embedding(9, 4), way

    def forward(self, x):
        return self.way(self, x)


@pytest.mark.parametrize("way", WAYS)
def test_an_index_is_refused_exactly_where_torch_refuses_it(way, tmp_path):
    model = Table(WAYS[way])
    bundle = exported(model, EXAMPLE, tmp_path, uncertainty=False)
    for column in range(3):
        for value in range(-6, 11):
            x = EXAMPLE.clone()
            x[1, column] = value
            try:
                expected = model(x).detach()
            except IndexError, RuntimeError:
                with pytest.raises(InputError, match="holds an index outside"):
                    bundle.predict(x)
            else:
                np.testing.assert_allclose(bundle.predict(x)["output"], expected, atol=1e-5)


def test_a_category_among_floats_is_refused_by_its_columns_name(tmp_path):
    model = Table(lambda m, x: F.dropout(m.small(x[:, 1].long()) * x[:, :1], 0.5, m.training))
    bundle = exported(model, EXAMPLE[:, :2].float(), tmp_path, columns=["income", "region"])
    assert bundle.uncertainty({"income": [-70.5], "region": [4]})["output"].variance.min() > 0
    with pytest.raises(InputError, match="'region' holds an index outside 0 to 4"):
        bundle.uncertainty({"income": [1.0], "region": [-1]})
    assert bundle.predict([[1, -0.5]])["output"].tolist() == [model.small.weight[0].tolist()]
    with pytest.raises(InputError, match="outside 0 to 4 in column 1"):
        bundle.predict([[1.0, 5.0]])


def test_a_table_that_grows_with_the_input_sets_no_range(tmp_path):
    model = Table(lambda m, x: torch.arange(x.shape[1]).float().index_select(0, x[:, 0])[:, None])
    bundle = exported(model, EXAMPLE - 1, tmp_path, inputs=["x:int64[batch,n]"], uncertainty=False)
    assert bundle.predict(np.full((1, 50), 49))["output"].tolist() == [[49]]


# No range of a whole input or of a column describes these.
COMPUTED = {
    "all but the first": lambda m, x: m.small(x[:, 1:]).sum(1),
    "a product": lambda m, x: m.large(x[:, 1] * x[:, 2]),
    "a bag": lambda m, x: F.embedding_bag(x[:, 1:] * 1, m.small.weight, mode="sum"),
    "a mean bag": lambda m, x: F.embedding_bag(x[:, 1:2] * 1, m.small.weight, padding_idx=2),
    "a max bag": lambda m, x: F.embedding_bag(x[:, 1:], m.small.weight, mode="max", padding_idx=1),
    "selected": lambda m, x: torch.index_select(m.large.weight.T, dim=-1, index=x[:, 1] * 2).T,
    "gathered": lambda m, x: m.small(x[:, 0]).gather(1, x[:, 1:2] * 1),
    "scattered": lambda m, x: m.small(x[:, 0]).scatter(1, x[:, 1:2] * 1, 7.0),
    "one hot": lambda m, x: F.one_hot(x[:, 1] * 2, num_classes=7).float(),
}


@pytest.mark.parametrize("way", COMPUTED)
def test_both_graphs_refuse_a_computed_index_exactly_where_torch_does(way, tmp_path):
    model = Table(lambda m, x: F.dropout(COMPUTED[way](m, x), 0.5, m.training)).eval()
    bundle = exported(model, EXAMPLE, tmp_path, inputs=["x:int64[batch,n]"])
    assert {node.domain for node in onnx.load(tmp_path / "bundle/model.onnx").graph.node} == {""}
    for value in range(-10, 11):
        x = EXAMPLE.clone()
        x[1, 1] = value
        try:
            expected = model(x).detach()
        except IndexError, RuntimeError:
            for ask in bundle.predict, bundle.uncertainty:
                with pytest.raises(InputError):
                    ask(x)
        else:
            np.testing.assert_allclose(bundle.predict(x)["output"], expected, atol=1e-5)
            assert np.isfinite(bundle.uncertainty(x)["output"].mean).all()


class Gather(OpRun):
    """As on a GPU, an index beyond the table raises nothing."""

    def _run(self, table, indices, axis=0):
        return (np.take(table, indices, axis=axis, mode="clip"),)


@pytest.mark.parametrize("way", ["all but the first", "a product", "selected"])
def test_a_provider_that_does_not_raise_gives_that_row_no_finite_answer(way, tmp_path):
    exported(Table(COMPUTED[way]), EXAMPLE, tmp_path, inputs=["x:int64[batch,n]"])
    graph = ReferenceEvaluator(str(tmp_path / "bundle/model.onnx"), new_ops=[Gather])
    with np.errstate(all="ignore"):
        (answer,) = graph.run(None, {"x": np.array([[1, 1, 1], [1, -1, 1], [1, 99, 1]])})
    assert np.isfinite(answer).any(1).tolist() == [True, False, False]
