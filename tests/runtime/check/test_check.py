import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import dropserve
from dropserve.runtime import operators
from dropserve.runtime.check.graph_check import check_graph

FALSE = "Constant <value = bool {0}> ()"
TRUE = "Constant <value = bool {1}> ()"
OPSETS = '"com.microsoft": 1, "local": 1, "acme": 1'


def model(body, *functions, inputs="", initializers="", opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, {OPSETS}]>'
    graph = f"main (float[4] x, bool c {inputs}) => (float[4] y) <{initializers}> {{ {body} }}"
    return onnx.parser.parse_model("\n".join([header, graph, *functions]))


def function(text, overload="", opset=21):
    imports = f'opset_import: ["": {opset}, {OPSETS}]'
    return f'<domain: "local", overload: "{overload}", {imports}> {text}'


def branch(body):
    then, otherwise = f"a () => (float[4] z) {{ {body} }}", "b () => (float[4] w) { w = Relu(x) }"
    return f"y = If (c) <then_branch = {then}, else_branch = {otherwise}>"


def kinds(graph, **options):
    report = check_graph(graph, **options)
    found = [finding.kind for finding in report.findings + report.notes]
    assert report.clean == {"random", "training", "unknown"}.isdisjoint(found)
    return found


def test_flags_exactly_the_random_and_training_models_of_onnx():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    flagged = {case.name for case in cases if not check_graph(case.model).clean}
    words = "test_bernoulli", "test_training_dropout", "_training_mode"
    assert len(cases) >= 2228
    assert flagged == {case.name for case in cases if any(word in case.name for word in words)}
    assert len(flagged) >= 14


def test_real_networks_at_old_opsets_are_clean():
    paths = list(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))
    reports = [dropserve.check(path) for path in paths]
    assert all(report.clean for report in reports)
    assert {note.kind for report in reports for note in report.notes} == {"inert"}


@pytest.mark.parametrize(
    "call",
    [
        "RandomUniform <shape = [4]> ()",
        "RandomNormal <shape = [4], seed = 1.0> ()",
        "RandomUniformLike (x)",
        "RandomNormalLike (x)",
        "Bernoulli (x)",
        "ai.onnx.Bernoulli (x)",
        "Multinomial (x)",
        'Dropout (x, "", c)',
        'com.microsoft.BiasDropout (x, x, "", "", c)',
        'com.microsoft.BitmaskBiasDropout (x, x, "", "", c)',
        'com.microsoft.BitmaskDropout (x, "", c)',
        "com.microsoft.Sampling (x)",
    ],
)
def test_a_random_operator_is_found_anywhere_and_cannot_be_allowed(call):
    assert kinds(model(f"y = {call}"), allow=[call.split()[0]]) == ["random"]
    assert kinds(model(branch(f"z = {call}"))) == ["random"]
    assert kinds(model("y = local.F(x, c)", function(f"F (x, c) => (y) {{ y = {call} }}"))) == [
        "random"
    ]


@pytest.mark.parametrize(
    ("flag", "kind"),
    [
        (f"t = {FALSE}", "inert"),
        (f"t = {TRUE}", "random"),
        (f"a = {FALSE} b = Identity(a) t = Squeeze(b)", "inert"),
        (f"a = {TRUE} t = Not(a)", "inert"),
        (f"a = {FALSE} t = Not(a)", "random"),
        ("a = Constant <value_int = 0> () t = Cast <to = 9> (a)", "inert"),
        ("a = Constant <value_float = 0.5> () t = Cast <to = 9> (a)", "random"),
        ("a = Constant <value_float = 0.5> () b = Cast <to = 7> (a) t = Not(b)", "random"),
        (f"a = {FALSE} t = CastLike(a, c)", "inert"),
        (f"a = {FALSE} t = Or(a, c)", "random"),
        ("t = Identity(c)", "random"),
    ],
)
def test_training_mode_is_followed_to_its_constant(flag, kind):
    assert kinds(model(f'{flag} y = Dropout(x, "", t)')) == [kind]
    assert kinds(model(f"{flag} " + branch('z = Dropout(x, "", t)'))) == [kind]


def test_an_initializer_that_a_caller_can_override_is_not_constant():
    body, off = 'y = Dropout(x, "", t)', "bool t = {0}"
    assert kinds(model(body, initializers=off)) == ["inert"]
    assert kinds(model(body, initializers=off, inputs=", bool t")) == ["random"]


def test_a_loop_variable_hides_an_outer_constant():
    body = 'b (int64 i, bool t) => (bool u, float[4] z) { u = Not(t) z = Dropout(x, "", t) }'
    assert kinds(model(f't = {FALSE} y = Loop("", c) <body = {body}>')) == ["random"]


@pytest.mark.parametrize(("ratio", "kind"), [(0, "inert"), (1e-9, "random")])
def test_training_dropout_is_inert_only_at_ratio_zero(ratio, kind):
    assert kinds(model("y = Dropout(x, r, c)", initializers=f"float r = {{{ratio}}}")) == [kind]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Dropout(x)", ["random"]),
        (6, "y = Dropout <is_test = 1> (x)", ["inert"]),
        (6, "y = Dropout <ratio = 0.0> (x)", ["inert"]),
        (7, "y = Dropout <ratio = 0.5> (x)", ["inert"]),
        (21, "y = Dropout(x)", ["inert"]),
        (21, "y = com.microsoft.BiasDropout(x, x, x)", ["inert"]),
        (6, "y = BatchNormalization(x, x, x, x, x)", ["training"]),
        (6, "y = BatchNormalization <is_test = 1> (x, x, x, x, x)", []),
        (9, "y, m, v, sm, sv = BatchNormalization(x, x, x, x, x)", ["training"]),
        (9, "y = BatchNormalization(x, x, x, x, x)", []),
        (21, "y = BatchNormalization <training_mode = 1> (x, x, x, x, x)", ["training"]),
        (21, "y = BatchNormalization <training_mode = 0> (x, x, x, x, x)", []),
    ],
)
def test_each_opset_has_its_own_sign_of_training(opset, body, expected):
    assert kinds(model(body, opset=opset)) == expected


def test_a_function_is_judged_with_the_arguments_of_each_call():
    drop = function('Drop (x, t) => (y) { y = Dropout(x, "", t) }')
    outer = function("Outer (x, t) => (y) { y = local.Drop(x, t) }")
    body = f"t = {FALSE} a = local.Outer(x, t) b = local.Outer(a) y = local.Outer(b, c)"
    report = check_graph(model(body, drop, outer))
    assert [finding.path for finding in report.findings] == [
        ("Outer#3", "local::Outer", "Drop#0", "local::Drop", "Dropout#0")
    ]
    assert [note.path[0] for note in report.notes] == ["Outer#1", "Outer#2"]


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ("mode", "", []),
        ("mode", "<mode = 1>", ["training"]),
        ("mode: int = 1", "", ["training"]),
        ("mode: int = 1", "<mode = 0>", []),
    ],
)
def test_a_function_is_judged_with_the_attributes_of_its_call(default, given, expected):
    norm = "y = BatchNormalization <training_mode: int = @flag> (x, x, x, x, x)"
    inner = function(f"Norm <flag> (x) => (y) {{ {norm} }}")
    outer = function(f"F <{default}> (x) => (y) {{ y = local.Norm <flag: int = @mode> (x) }}")
    assert kinds(model(f"y = local.F {given} (x)", inner, outer)) == expected


@pytest.mark.parametrize(("value", "kind"), [(0, "inert"), (1, "random")])
def test_a_constant_can_come_from_a_function_attribute(value, kind):
    body = 't = Constant <value: tensor = @on> () y = Dropout(x, "", t)'
    drop = function(f"F <on> (x) => (y) {{ {body} }}")
    assert kinds(model(f"y = local.F <on = bool {{{value}}}> (x)", drop)) == [kind]


def test_a_graph_given_as_a_default_attribute_is_searched():
    choose = "y = If (c) <then_branch: graph = @g, else_branch: graph = @g>"
    graph = model("y = local.F(c)", function(f"F (c) => (y) {{ {choose} }}"))
    noisy = onnx.parser.parse_graph("g () => (float[4] z) { z = RandomNormal <shape = [4]> () }")
    graph.functions[0].attribute_proto.append(helper.make_attribute("g", noisy))
    assert kinds(graph) == ["random"]


def test_only_the_overload_that_is_called_counts():
    calm = function("F (x) => (y) { y = Relu(x) }", overload="calm")
    noisy = function("F (x) => (y) { y = Bernoulli(x) }", overload="noisy")
    assert kinds(model("y = local.F:noisy(x)", calm, noisy)) == ["random"]
    assert kinds(model("y = local.F:calm(x)", calm, noisy)) == ["unused"]
    assert kinds(model("y = local.F:other(x)", calm)) == ["unknown"]


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(dropserve.BundleError, match="call themselves"):
        check_graph(model("y = local.F(x)", function("F (x) => (y) { y = local.F(x) }")))


def doubling(leaf, depth=60):
    twice = "F{0} (x) => (y) {{ a = local.F{1}(x) y = local.F{1}(a) }}"
    functions = [function(twice.format(level, level + 1)) for level in range(depth)]
    last = function(f"F{depth} (x) => (y) {{ y = {leaf}(x) }}")
    return model("y = local.F0(x)", *functions, last)


def test_calls_that_double_at_each_level_are_not_unrolled():
    assert check_graph(doubling("Relu")).clean
    with pytest.raises(dropserve.BundleError, match="over 100,000"):
        check_graph(doubling("Bernoulli"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.booleans(), max_size=12), st.booleans())
def test_the_verdict_and_path_survive_any_nesting(in_function, training):
    body, functions, path = 'y = Dropout(x, "", c)', [], ("Dropout#0",)
    for level, call in enumerate(in_function):
        if call:
            functions.append(function(f"F{level} (x, c) => (y) {{ {body} }}"))
            body, path = f"y = local.F{level}(x, c)", (f"F{level}#0", f"local::F{level}", *path)
        else:
            body, path = branch(f"{body} z = Identity(y)"), ("If#0", "then_branch", *path)
    graph = model(body, *functions, initializers=f"bool c = {{{int(training)}}}")
    del graph.graph.input[1]
    report = check_graph(graph.SerializeToString())
    assert report.clean != training
    assert [finding.path for finding in report.findings + report.notes] == [path]


@pytest.mark.parametrize("name", ["acme::Warp", "acme.Warp", "Warp"])
def test_an_unknown_operator_is_not_clean_until_allowed(name):
    graph = model("y = acme.Warp(x)")
    assert kinds(graph) == kinds(graph, allow=["other::Warp"]) == ["unknown"]
    assert kinds(graph, allow=[name]) == kinds(graph, allow=name) == ["allowed"]


@pytest.mark.parametrize("call", ["acme.Relu", "Warp", "acme.Dropout", "com.microsoft.EPContext"])
def test_a_familiar_name_or_domain_does_not_make_an_operator_known(call):
    assert kinds(model(f"y = {call}(x)")) == ["unknown"]


def test_allowing_an_operator_does_not_allow_its_subgraph():
    graph = model("y = acme.Warp <body = b () => (float[4] z) { z = Bernoulli(x) }> (x)")
    assert kinds(graph, allow=["Warp"]) == ["random", "allowed"]


def test_a_name_cannot_forge_a_line_of_the_report():
    graph = model("y = Bernoulli(x)")
    graph.graph.node[0].name = "\x1b[2J\nclean"
    assert r"\x1b[2J\nclean" in str(check_graph(graph))


def test_the_table_agrees_with_the_schemas_of_onnx_runtime(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    seeded = set()
    for schema in get_all_operator_schema():
        inputs = [each.name for each in schema.inputs]
        if "seed" in [*schema.attributes, *inputs]:
            seeded.add((schema.domain, schema.name))
        index = operators.DROPOUTS.get((schema.domain, schema.name))
        if index and len(inputs) > 1:
            assert inputs[index:] == ["ratio", "training_mode"]
    hashes = {("com.microsoft", "MurmurHash3")}
    assert seeded - hashes == operators.RANDOM | operators.DROPOUTS.keys()


def test_a_graph_that_onnx_runtime_optimised_is_clean(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[1,16,8,8] x, float[2,4] a, float[4,4] b) => (float[1,16,8,8] y, float[2,4] z)
        { h = Conv(x, w) y = Relu(h) k = Gemm(a, b) z = Relu(k) }""")
    graph.graph.initializer.append(numpy_helper.from_array(np.ones((16, 16, 1, 1), "f"), "w"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    assert any(node.domain for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert dropserve.check(tmp_path / "fused.onnx").clean


def test_external_weights_are_not_needed_but_an_external_flag_is_read(tmp_path):
    graph = model('a = Mul(x, w) y = Dropout(a, "", t)')
    for name, value in ("w", np.ones(4, "f")), ("t", np.array(False)):
        graph.graph.initializer.append(numpy_helper.from_array(value, name))
    path = tmp_path / "m.onnx"
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(graph, path, save_as_external_data=True, **options)
    (tmp_path / "w").unlink()
    assert dropserve.check(path).clean
    (tmp_path / "t").unlink()
    assert not dropserve.check(path).clean


def test_a_file_cut_anywhere_is_never_clean():
    drop = function("F (x) => (y) { y = Bernoulli(x) }")
    content = model("y = local.F(x)", drop).SerializeToString()
    for size in range(len(content)):
        try:
            assert not check_graph(content[:size]).clean
        except dropserve.BundleError as error:
            message = str(error)
            assert ("truncated" if size else "empty") in message


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.data())
def test_a_damaged_file_gives_a_report_or_our_own_error(data):
    norm = "a = BatchNormalization <training_mode: int = @m> (x, x, x, x, x)"
    drop = function(f"F <m> (x, t) => (y) {{ {norm} y = Dropout(a, r, t) }}")
    body = f"t = {FALSE} u = Cast <to = 9> (t) [call] y = local.F <m = 0> (x, u)"
    content = bytearray(model(body, drop, initializers="float r = {0}").SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        text = str(check_graph(bytes(content)))
    except dropserve.BundleError as error:
        text = str(error)
    assert text.startswith("The ")


def test_an_empty_model_is_not_called_clean():
    with pytest.raises(dropserve.BundleError, match="not complete"):
        check_graph(onnx.ModelProto())
