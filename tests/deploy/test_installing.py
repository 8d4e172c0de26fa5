"""Installs into new environments outside the checkout. Each takes minutes and about 6 GB."""

import re
import sys

import pytest
from deploying import PROJECT, copy_of_checkout, free_port, run

pytestmark = pytest.mark.slow(seconds=240)


def wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", checkout / "dist", checkout)
    (built,) = (checkout / "dist").iterdir()
    return built


def git_url(checkout):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_from_a_new_install(scratch, source):
    checkout, bin, home = (
        copy_of_checkout(scratch / "checkout"),
        scratch / "venv/bin",
        scratch / "me",
    )
    run(sys.executable, "-m", "venv", bin.parent)
    run(bin / "pip", "install", "--no-compile", source(checkout))
    checkout.rename(scratch / "gone")
    # A user's own module of that name must not get in the way.
    home.mkdir()
    (home / "models.py").write_text("raise SystemExit('This is not the models of dropserve.')")

    printed = run(bin / "dropserve", "demo", cwd=home)
    assert float(re.search(r"accuracy +([\d.]+)%", printed)[1]) > 95

    listing = "import importlib.metadata as m; print(*m.files('dropserve'), sep='\\n')"
    files = run(bin / "python", "-c", listing, cwd=home).splitlines()
    tops = {name.partition("/")[0] for name in files if not name.endswith("/bin/dropserve")}
    assert tops == {"dropserve", f"dropserve-{PROJECT['project']['version']}.dist-info"}
    assert not [name for name in files if re.match("dropserve/(tests|deploy|benchmarks)/", name)]

    save = "import numpy as np; np.save('rows.npy', np.zeros((2, 1, 8, 8), 'float32'))"
    run(bin / "python", "-c", save, cwd=home)
    unused = f"127.0.0.1:{free_port()}"
    needs = {
        "hf": ["export", "hf:any", "-o", "out"],
        "webgpu": ["serve", "bundles/digits", "--device", "webgpu"],
        "ray": ["score", "bundles/digits", "rows.npy", "-o", "out.csv", "--ray", unused],
    }
    assert needs.keys() == PROJECT["project"]["optional-dependencies"].keys()
    for extra, command in needs.items():
        assert f'pip install ".[{extra}]"' in run(bin / "dropserve", *command, cwd=home, status=1)
