"""The stochastic-op check: can anything in an ONNX model draw, or act as it does in training?"""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import onnx

from ...errors import BundleError
from .. import operators
from ..bundle.folder import read_bundle
from ..bundle.onnx_file import is_whole, parse_model, read_model
from .scope import Scalar, Scope, domain_of

type Kind = Literal["random", "training", "unknown", "inert", "allowed", "unused"]
type Verdict = tuple[Kind, str]

# Functions that call each other can multiply one node into more places than memory holds.
MAX_FINDINGS = 100_000

# The kinds that make a model not clean.
_FIXES = {
    "random": "Export the model in eval mode, and take out any draw that is left in it.",
    "training": "Call `model.eval()` before the export.",
    "unknown": "If you know that an operator draws nothing, pass --allow NAME (allow= in Python).",
}


@dataclass(frozen=True)
class Finding:
    kind: Kind
    operator: str
    # The nodes, subgraphs and functions that lead to the node. One without a name is `Type#index`.
    path: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        line = f"{self.kind:<8}  {self.operator}  at {' > '.join(self.path)}: {self.reason}"
        # Names come from the file, and must not steer a terminal or forge a line of a log.
        return line if line.isprintable() else line.encode("unicode_escape").decode()


@dataclass(frozen=True)
class CheckReport:
    subject: str
    findings: tuple[Finding, ...]
    # Worth knowing, and harmless.
    notes: tuple[Finding, ...]

    @property
    def clean(self) -> bool:
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        return {"clean": self.clean, **asdict(self)}

    def __str__(self) -> str:
        verdict = "clean: nothing in it is random" if self.clean else "not clean"
        kinds = {finding.kind for finding in self.findings}
        lines = [f"{self.subject} is {verdict}."]
        lines += [f"  {finding}" for finding in self.findings + self.notes]
        lines += [fix for kind, fix in _FIXES.items() if kind in kinds]
        return "\n".join(lines)


def check(path: str | os.PathLike[str], allow: Iterable[str] = ()) -> CheckReport:
    """Check an ONNX file, or a bundle's hashes and graphs. Raise BundleError if it is unreadable.

    `allow` names unknown operators that draw nothing, as `domain::Name` or `Name`.
    """
    path, allowed = Path(path), _names(allow)
    if not os.path.isdir(path):
        return _report(str(path), _NodeWalk(read_model(path), allowed).run(path.parent))
    found: list[Finding] = []
    for name, content in read_bundle(path).files.items():
        if name.endswith(".onnx"):
            found += _under(name, _NodeWalk(parse_model(content, str(path / name)), allowed).run())
    return _report(str(path), found)


def check_graph(model: bytes | onnx.ModelProto, allow: Iterable[str] = ()) -> CheckReport:
    """Check a model in memory. No file is opened."""
    subject = "The graph"
    if not isinstance(model, onnx.ModelProto):
        model = parse_model(model, subject)
    elif not is_whole(model):
        raise BundleError("The model is not complete: it lacks a graph or its opset imports.")
    return _report(subject, _NodeWalk(model, _names(allow)).run())


def _names(allow: Iterable[str]) -> frozenset[str]:
    return frozenset([allow] if isinstance(allow, str) else allow)


def _report(subject: str, found: list[Finding]) -> CheckReport:
    return CheckReport(
        subject,
        findings=tuple(finding for finding in found if finding.kind in _FIXES),
        notes=tuple(finding for finding in found if finding.kind not in _FIXES),
    )


def _under(step: str, found: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, path=(step, *finding.path)) for finding in found]


def _qualified(domain: str, name: str, overload: str = "") -> str:
    return (f"{domain}::" if domain else "") + f"{name}" + (f":{overload}" if overload else "")


class _NodeWalk:
    """One walk over a model's nodes. A function is judged at each call, with that call's values."""

    def __init__(self, model: onnx.ModelProto, allowed: frozenset[str]) -> None:
        self.model = model
        self.allowed = allowed
        # A list, since runtimes differ in which of two functions of one name they take.
        self.functions: dict[tuple[str, str, str], list[onnx.FunctionProto]] = {}
        for function in model.functions:
            key = domain_of(function), function.name, function.overload
            self.functions.setdefault(key, []).append(function)
        self.called: set[tuple[str, str, str]] = set()
        self.judged: dict[Hashable, list[Finding]] = {}

    def run(self, folder: Path | None = None) -> list[Finding]:
        versions = (entry.version for entry in self.model.opset_import if not domain_of(entry))
        scope = Scope(min(versions, default=1), folder)
        try:
            found = self._nodes(self.model.graph.node, scope.inside_graph(self.model.graph))
            return found + list(self._unused(scope))
        except RecursionError:
            raise BundleError(
                "The model's functions call themselves, which ONNX forbids, or nest hundreds "
                "deep. Export it again."
            ) from None

    def _unused(self, scope: Scope) -> Iterator[Finding]:
        for key in sorted(self.functions.keys() - self.called, key=str):
            for finding in self._call(key, onnx.NodeProto(), scope):
                if finding.kind in _FIXES:
                    yield replace(finding, kind="unused", reason="its function is never called")

    def _nodes(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> list[Finding]:
        found: list[Finding] = []
        for index, node in enumerate(nodes):
            if here := self._node(node, scope):
                found += _under(f"{node.name}" or f"{node.op_type}#{index}", here)
            if len(found) > MAX_FINDINGS:
                raise BundleError(
                    f"The model has over {MAX_FINDINGS:,} random, unknown or dropout nodes, which "
                    "is more than the check lists."
                )
        return found

    def _node(self, node: onnx.NodeProto, scope: Scope) -> list[Finding]:
        domain, name = domain_of(node), f"{node.op_type}"
        key = domain, node.op_type, node.overload
        found = []
        verdict = _judge(node, scope)
        if verdict and verdict[0] == "unknown":
            if key in self.functions:
                verdict = None
            elif self.allowed & {
                name,
                f"{domain}.{name}",
                _qualified(domain, name),
                _qualified(*key),
            }:
                verdict = "allowed", "taken on trust"
        if verdict:
            found.append(Finding(verdict[0], _qualified(*key), (), verdict[1]))
        found += self._subgraphs(node.attribute, scope)
        if key in self.functions:
            found += self._call(key, node, scope)
        else:
            scope.learn(node)
        return found

    def _subgraphs(self, attributes: Iterable[onnx.AttributeProto], scope: Scope) -> list[Finding]:
        found = []
        for attribute in attributes:
            graphs = {f"{attribute.name}[{i}]": graph for i, graph in enumerate(attribute.graphs)}
            if attribute.HasField("g"):
                graphs[f"{attribute.name}"] = attribute.g
            for step, graph in graphs.items():
                found += _under(step, self._nodes(graph.node, scope.inside_graph(graph)))
        return found

    def _call(self, key: tuple[str, str, str], call: onnx.NodeProto, outer: Scope) -> list[Finding]:
        self.called.add(key)
        found = []
        for function in self.functions[key]:
            scope = outer.inside_call(call, function)
            signature = (
                id(function),
                scope.opset,
                scope.omitted,
                tuple(scope.values.get(name) for name in function.input),
                tuple((name, value.SerializeToString()) for name, value in scope.bound.items()),
            )
            if signature not in self.judged:
                given = outer.attributes(call)
                defaults = [each for each in function.attribute_proto if each.name not in given]
                inside = self._nodes(function.node, scope) + self._subgraphs(defaults, scope)
                self.judged[signature] = _under(_qualified(*key), inside)
            found += self.judged[signature]
        return found


def _judge(node: onnx.NodeProto, scope: Scope) -> Verdict | None:
    operator = domain_of(node), f"{node.op_type}"
    if operator in operators.RANDOM:
        return "random", "draws on every run"
    if operator in operators.DROPOUTS:
        return _judge_dropout(node, scope, operators.DROPOUTS[operator])
    if operator in operators.BATCH_NORMS:
        return _judge_batch_norm(node, scope)
    if operators.is_deterministic(*operator):
        return None
    return "unknown", "nothing is known about this operator"


def _judge_dropout(node: onnx.NodeProto, scope: Scope, ratio_index: int) -> Verdict:
    ratio: Scalar | None
    if _in_training_by_is_test(node, scope):
        ratio, cause = scope.attribute(node, "ratio", 0.5), "is_test is not set"
    else:
        training = scope.input(node, ratio_index + 1, default=False)
        if training is not None and not training:
            return "inert", "not in training mode, so it drops nothing"
        ratio = scope.input(node, ratio_index, default=0.5)
        cause = "training_mode is true" if training else "training_mode is not a constant"
    return ("inert", "its ratio is 0, so it drops nothing") if ratio == 0 else ("random", cause)


def _judge_batch_norm(node: onnx.NodeProto, scope: Scope) -> Verdict | None:
    # From opset 7 to 13, only asking for the statistics as outputs marks training mode.
    if (
        scope.attribute(node, "training_mode")
        or any(node.output[1:])
        or _in_training_by_is_test(node, scope)
    ):
        return "training", "in training mode, so it normalises by the batch's own statistics"
    return None


def _in_training_by_is_test(node: onnx.NodeProto, scope: Scope) -> bool:
    """Before opset 7, a node is in training mode unless it says otherwise."""
    return not domain_of(node) and scope.opset < 7 and not scope.attribute(node, "is_test")
