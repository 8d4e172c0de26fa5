import ast
import sys
from importlib.metadata import packages_distributions

from deploying import PROJECT, ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SERVE = PROJECT["dependency-groups"]["serve"]
BASE = PROJECT["project"]["dependencies"]


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def test_the_group_repeats_the_base_dependencies_up_to_those_for_export():
    assert BASE[: len(SERVE)] == SERVE
    assert not names(SERVE) & {"torch", "torchvision", "timm", "onnxscript"}


def test_the_group_holds_every_base_dependency_that_serving_imports():
    imported = set()
    for path in [*ROOT.glob("runtime/**/*.py"), *ROOT.glob("service/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    providers = packages_distributions()
    tops = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    needed = names(provider for top in tops for provider in providers[top]) & names(BASE)
    assert {"bentoml", "numpy"} <= needed <= names(SERVE)


def test_every_package_of_the_source_is_listed_for_the_wheel():
    listed = PROJECT["tool"]["setuptools"]["packages"]
    tops = [path.parent for path in ROOT.glob("*/__init__.py")]
    found = [path.parent.relative_to(ROOT) for top in tops for path in top.rglob("__init__.py")]
    assert set(listed) == {"dropserve", *(".".join(("dropserve", *path.parts)) for path in found)}
