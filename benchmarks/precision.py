"""Size, speed and agreement with fp32 at each precision.

python benchmarks/precision.py export FOLDER
python benchmarks/precision.py time FOLDER [--device cuda]
"""

import argparse
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import dropserve
from dropserve.cli.main import main as command

PRECISIONS = ("fp32", "fp16", "int8")
ROWS = 96
ROUNDS = 9
# Wide enough that every bundle is written. The report shows which would pass the default.
MAX_CHANGE = "0.5"


def crops() -> list[Image.Image]:
    """Of scikit-learn's two photographs. Few show one clear object, so this is a hard case."""
    random, photos = np.random.default_rng(0), load_sample_images().images
    images = []
    for index in range(ROWS):
        photo = photos[index % 2]
        side = random.integers(224, min(photo.shape[:2]))
        top, left = (random.integers(size - side) for size in photo.shape[:2])
        images.append(Image.fromarray(photo[top : top + side, left : left + side]))
    return images


def sentences() -> list[str]:
    """From Python's reference manual."""
    found = re.findall(r"[A-Z][a-z ,\n]{50,110}\.", " ".join(topics.values()))
    distinct = sorted({" ".join(sentence.split()) for sentence in found})
    return distinct[:: len(distinct) // ROWS][:ROWS]


MODELS: dict[str, tuple[list[str], Callable[[], list[Any]]]] = {
    "resnet50": (["timm:resnet50.a1_in1k", "--arg", "drop_path_rate=0.05"], crops),
    "distilbert": (["hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"], sentences),
}


def export(folder: Path) -> None:
    for name, (source, data) in MODELS.items():
        example = folder / f"{name}.npz"
        for precision in PRECISIONS:
            bundle = folder / f"{name}-{precision}"
            options = ["--precision", precision, "--max-change", MAX_CHANGE]
            options += ["--example", str(example)] * (precision != "fp32")
            if not bundle.exists() and command(["export", *source, "-o", str(bundle), *options]):
                raise SystemExit(1)
            if precision == "fp32":
                np.savez(example, **dropserve.load(bundle, "cpu").prepare(data()))


def measure(folder: Path, device: str, threads: int) -> None:
    print("| model | precision | model.onnx, MB | predict, ms | uncertainty (T = 32), ms |")
    print("|---|---|---|---|---|")
    for name in MODELS:
        example = dict(np.load(folder / f"{name}.npz"))
        models = {p: dropserve.load(folder / f"{name}-{p}", device, threads) for p in PRECISIONS}
        times = defaultdict(list)
        # Precisions take turns on each new row and seed. The first round warms them.
        for index in range(ROUNDS + 1):
            row = {key: array[index : index + 1] for key, array in example.items()}
            for precision, model in models.items():
                for kind, ask in enumerate((model.predict, partial(model.uncertainty, seed=index))):
                    began = time.perf_counter()
                    ask(row)
                    times[precision, kind].append(1000 * (time.perf_counter() - began))
        medians = {key: statistics.median(values[1:]) for key, values in times.items()}
        for precision in PRECISIONS:
            size = (folder / f"{name}-{precision}" / "model.onnx").stat().st_size / 1e6
            cells = [
                f"{medians[precision, k]:.1f} ({medians['fp32', k] / medians[precision, k]:.2f}x)"
                for k in range(2)
            ]
            print(f"| {name} | {precision} | {size:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["export", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if args.step == "export":
        export(args.folder)
    else:
        measure(args.folder, args.device, args.threads)
