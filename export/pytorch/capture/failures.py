"""Say in which layer, and on which of the user's lines, a trace or its translation failed."""

import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ....errors import ExportError
from ..run.locations import is_users
from ..run.policy import Line
from ..run.private_copy import PATH


def explain(error: BaseException, model: nn.Module, traced: fx.Graph | None) -> ExportError:
    """`traced` is the finished trace, if it was the translation that failed."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    layer, lines = _in_frames(chain) if traced is None else _in_graph(chain, traced)
    name, where = type(model).__name__, _where(layer, lines)
    if any(isinstance(link, GuardOnDataDependentSymNode) for link in chain):
        return ExportError(
            f"{name} lets a tensor's values steer Python, so a graph would keep only the path that "
            f"the example took.{where}\nUse torch.where or torch.cond there."
        )
    cause_text = str(chain[-1]).strip().split("\n")[0][:400]
    if re.search(r"FakeTensor|SymInt|tensor subclass", cause_text):
        return ExportError(
            f"Torch cannot trace {name} into ONNX: a step needs plain numbers, and is given ones "
            f"that depend on the inputs.{where}\nKeep them in tensors there, or give the axis that "
            f"they come from its fixed size. Torch says: {cause_text}"
        )
    return ExportError(
        f"Torch cannot trace {name} into ONNX: {type(chain[-1]).__name__}: {cause_text}{where}\n"
        "Rewrite that step with tensor operations that torch.onnx.export supports."
    )


def _in_frames(chain: Sequence[BaseException]) -> tuple[str, list[Line]]:
    layer, lines = "", []
    for error in chain:
        for frame, number in traceback.walk_tb(error.__traceback__):
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(owner, nn.Module) and PATH in vars(owner):
                layer = f"{vars(owner)[PATH] or 'model'} ({type(owner).__name__})"
            if layer:
                lines.append((code.co_filename, number))
    return layer, lines


def _in_graph(chain: Sequence[BaseException], graph: fx.Graph) -> tuple[str, list[Line]]:
    """By the first node whose operator the errors name."""
    named = re.findall(r"\b\w+(?:\.|::)(\w+)", " ".join(map(str, reversed(chain))))
    nodes = {
        node.target._opname: node
        for node in reversed(graph.nodes)
        if hasattr(node.target, "_opname")
    }
    node = next((nodes[name] for name in named if name in nodes), None)
    if node is None:
        return "", []
    layer = ""
    for path, kind in node.meta.get("nn_module_stack", {}).values():
        if (inner := re.fullmatch(r"network\.model(?:\.(.+))?", path)) is not None:
            layer = f"{inner[1] or 'model'} ({kind.rpartition('.')[2]})"
    found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return layer, [(file, int(number)) for file, number in found]


def _where(layer: str, lines: Sequence[Line]) -> str:
    """The last line of the user's own, and then that of a model library which it led to."""
    theirs = [line for line in lines if is_users(line[0])]
    # PyG generates modules outside its package, in files named with their whole dotted path.
    own = [one for one in theirs if "-packages" not in one[0] and "." not in Path(one[0]).stem]
    shown = [
        f"{Path(file).name}:{number}   {linecache.getline(file, number).strip()}"
        for file, number in dict.fromkeys(own[-1:] + theirs[-1:])
    ]
    return "".join(f"\n  {text}" for text in [*shown, *([f"in {layer}"] if layer else [])])
