"""Read the files that users save tensors in. None of them runs code unless it is trusted."""

import argparse
import pathlib
import pickle
import re
import types
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...errors import ExportError
from .request import explained

_DATA_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".jpg", ".jpeg", ".png")
# Plain data that training scripts leave beside their weights: options, paths and NumPy metrics.
_NUMPY_BUILDERS = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    *[
        (pure, f"{module}.{name}")
        for pure, name in [
            (pathlib.PurePosixPath, "PosixPath"),
            (pathlib.PureWindowsPath, "WindowsPath"),
        ]
        for module in ("pathlib", "pathlib._local")
    ],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *_NUMPY_BUILDERS,
    *[(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS],  # type: ignore[union-attr]
]


def read_tensors(path: Path, *, trust_pickle: bool) -> Any:
    """What a .npy, .npz, safetensors or `torch.save` file holds, on the CPU."""
    if not path.is_file():
        cause = "is a folder: name a file in it" if path.is_dir() else "does not exist"
        raise ExportError(f"{path} {cause}.")
    suffix = path.suffix.lower()
    if suffix in _DATA_FILES:
        raise ExportError(
            f"{path} is not a file of tensors. Save the model's inputs with numpy.save, or give "
            "their shapes with --input. Tensors are read from .npy, .npz, .pt and .safetensors."
        )
    with explained(f"{path} cannot be read", "Check that it is whole, and of its suffix's format."):
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if suffix in (".npy", ".npz"):
            loaded = np.load(path, allow_pickle=trust_pickle)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                return dict(loaded)
        return _unpickle(path, trust_pickle)


def _unpickle(path: Path, trusted: bool) -> Any:
    if _is_torchscript(path):
        raise ExportError(
            f"{path} is a TorchScript program. Save the original model's state_dict() instead."
        )
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=not trusted)
    except pickle.UnpicklingError as error:
        if trusted:
            raise
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"holds a pickled {found[1]}, and loading that can run code"
        else:
            cause = "is not a file of plain tensors: it is damaged, or loading it can run code"
        raise ExportError(f"{path} {cause}. If you trust the file, pass --trust-pickle.") from None


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read_labels(path: Path) -> tuple[str, ...]:
    with explained(f"{path} cannot be read", "--labels takes UTF-8 text, one name to a line."):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    if labels := tuple(filter(None, map(str.strip, lines))):
        return labels
    raise ExportError(f"{path} is empty. --labels takes one name to a line.")
