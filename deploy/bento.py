"""The service that `bentoml build` packs, with every bundle in `bundles/`."""

import tomllib
from pathlib import Path

import bentoml

from dropserve import DropserveError
from dropserve.service import create_service

ROOT = Path(__file__).parents[1]


def _bundles() -> list[Path]:
    folders = sorted(path.parent for path in ROOT.glob("bundles/[!.]*/manifest.json"))
    if not folders:
        raise DropserveError(f"{ROOT / 'bundles'} holds no bundle. `dropserve export` makes one.")
    for folder in folders:
        if folder.resolve() != ROOT.resolve() / "bundles" / folder.name:
            raise DropserveError(f"BentoML packs no links, so copy the bundle to {folder}.")
    return folders


def _image() -> bentoml.images.Image:
    """As deploy/Dockerfile: the serving group, then the package without its other dependencies."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["dependency-groups"]
    packages = [one for one in (*groups["serve"], *groups["serve-cuda"]) if isinstance(one, str)]
    source = [path.name for path in ROOT.iterdir() if (path / "__init__.py").exists()]
    python = (ROOT / ".python-version").read_text("utf-8").strip()
    return (
        bentoml.images.Image(python_version=python, lock_python_packages=False)
        .python_packages(*packages)
        .build_include(
            "pyproject.toml", "README.md", "__init__.py", "errors.py", "py.typed", *sorted(source)
        )
        .run("uv pip install --no-deps ./src")
    )


service = create_service(*_bundles(), image=_image())
