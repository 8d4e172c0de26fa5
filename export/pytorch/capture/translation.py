"""From a traced program to ONNX, with torch's own translation.

`torch.onnx.export` first traces the whole program twice more, to remove writes in place and the few
operators that it cannot translate. That is most of its time, so we rewrite just those nodes, and
leave to torch the programs that need more.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _check_valid_to_preserve, _is_cia_op
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration
from torch.utils import _pytree as pytree

from ...graph.editing import OPSET
from ..probe.lookups import storage_of


def to_onnx(program: torch.export.ExportedProgram) -> ir.Model:
    try:
        return _by_node(program)
    except Exception:
        # Each rewrite so far has left the program as it was in meaning.
        return _whole(program)


def _whole(program: torch.export.ExportedProgram) -> ir.Model:
    exported = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    assert exported is not None
    return exported.model


@cache
def _registry() -> Any:
    return _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)


@cache
def _decompositions() -> dict[Any, Any]:
    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    return _decomp.create_onnx_friendly_decomposition_table(translated)


def _by_node(program: torch.export.ExportedProgram) -> ir.Model:
    module = program.graph_module
    if list(module.children()):
        raise NotImplementedError("The program has subgraphs.")
    _fx_passes.remove_assertion_nodes(module)
    _write_nothing(module.graph)
    for node in list(_operators(module.graph)):
        if not _is_translated(node.target):
            _decompose(node)
    if any(node.target._schema.is_mutable for node in _operators(module.graph)):
        raise NotImplementedError("A decomposition writes in place.")
    module.graph.eliminate_dead_code()
    _rename_outputs(program)
    _fx_passes.insert_type_promotion_nodes(module)
    exported = _core._exported_program_to_onnx_program(program, registry=_registry())
    version_converter.convert_version(exported.model, OPSET)
    exported.optimize()
    return exported.model


def _is_translated(operator: Any) -> bool:
    """Whether torch's exporter takes it as it is, which it does for no composite that aliases."""
    if _is_cia_op(operator) and not _check_valid_to_preserve(operator):
        return False
    return _registry().is_registered(operator) or operator.namespace == "onnx_symbolic"


def _operators(graph: fx.Graph) -> Iterator[Any]:
    return (node for node in graph.nodes if isinstance(node.target, OpOverload))


def _write_nothing(graph: fx.Graph) -> None:
    """Make each write in place return a new tensor, where nothing else would see the write."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharing = defaultdict(list)
    for node in graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                sharing[storage_of(value)].append(node)
    for node in _operators(graph):
        if not node.target._schema.is_mutable:
            continue
        storage = storage_of(node.args[0].meta["val"])
        for other in [one for one in sharing[storage] if order[one] < order[node]]:
            if any(order[user] > order[node] for user in other.users):
                raise NotImplementedError("The write is seen through another view.")
        name = node.target._opname
        if not name.endswith("_") or name.endswith("__") or (name == "copy_" and _broadcasts(node)):
            raise NotImplementedError(f"{name} has no simple functional form.")
        # By the arguments, since names differ: `pow_.Scalar` is `pow.Tensor_Scalar`.
        forms = getattr(torch.ops.aten, name[:-1]).op_overloads()
        node.target = next(form for form in forms if _takes(form) == _takes(node.target))


def _takes(operator: Any) -> list[str]:
    return [str(argument.type) for argument in operator._schema.arguments]


def _broadcasts(copy: Any) -> bool:
    target, source = (argument.meta["val"] for argument in copy.args[:2])
    return str(target.shape) != str(source.shape)


def _decompose(node: Any) -> None:
    inputs = node.all_input_nodes
    values = [one.meta["val"] for one in inputs]

    def call(*given: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, given, strict=True)).get
        )
        return node.target(*args, **kwargs)

    with detect_fake_mode([*values, node.meta["val"]]), enable_python_dispatcher():  # type: ignore[union-attr]
        if node.target is torch.ops.aten.adaptive_avg_pool2d.default:
            # For a channels-last input it would set strides in place, and a graph has none.
            values[0] = values[0].new_empty(values[0].shape)
        part = make_fx(call, _decompositions())(*values).graph
    if part.find_nodes(op="get_attr"):
        raise NotImplementedError("A decomposition has a constant.")
    for inner in part.nodes:
        # So that a failure can name the user's line.
        inner.meta |= {
            k: v for k, v in node.meta.items() if k in ("stack_trace", "nn_module_stack")
        }
    with node.graph.inserting_before(node):
        given = dict(zip(part.find_nodes(op="placeholder"), inputs, strict=True))
        result = node.graph.graph_copy(part, given)
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for item in list(node.users):
        item.replace_all_uses_with(result[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def _rename_outputs(program: torch.export.ExportedProgram) -> None:
    """The signature knows the outputs by their nodes' names."""
    nodes = program.graph.output_node().args[0]
    for spec, node in zip(program.graph_signature.output_specs, nodes, strict=True):
        spec.arg.name = node.name
