"""One file names the version of Python, and all else follows it."""

import os
import shutil
import sys

import pytest
from deploying import PROJECT, ROOT, program, run

VERSION = (ROOT / ".python-version").read_text().strip()


def test_the_package_and_the_image_name_the_same_version():
    assert PROJECT["project"]["requires-python"] == f">={VERSION}"
    assert f"FROM python:{VERSION}-slim" in (ROOT / "deploy/Dockerfile").read_text()


@pytest.fixture
def make(tmp_path):
    """Make the environment alone, where the PATH has no Python."""
    for name in "Makefile", ".python-version":
        shutil.copy(ROOT / name, tmp_path)
    (tools := tmp_path / "tools").mkdir()
    for name in "cat", "cksum", "touch", "echo":
        os.symlink(program(name), tools / name)
    options = {"cwd": tmp_path, "env": {"PATH": str(tools)}}
    return lambda *words, **more: run(program("make"), ".venv/created", *words, **options, **more)


def test_without_that_version_make_says_what_to_install(make):
    assert f"Install Python {VERSION}, or uv" in make(status=2)


def test_an_environment_of_another_version_is_made_again(make, tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/created").touch()
    (tmp_path / ".venv/bin/python").symlink_to(program("false"))
    (tmp_path / ".python-version").write_text("{}.{}".format(*sys.version_info))
    make(f"PYTHON={sys.executable}")
    assert run(tmp_path / ".venv/bin/python", "-V") == run(sys.executable, "-V")
    assert "up to date" in make()
