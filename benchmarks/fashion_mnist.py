"""One ResNet on Fashion-MNIST, with and without stochastic depth: trained, exported, evaluated.

    python benchmarks/fashion_mnist.py FOLDER [--epochs 20] [--blocks 3]

The data is Debian's package dataset-fashion-mnist (Xiao, Rasul and Vollgraf 2017, MIT licence).
What FOLDER already holds is not made again.
"""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from dropserve.export import export_model
from dropserve.models import ResNet, train
from dropserve.offline.calibrate import calibrate
from dropserve.offline.evaluate import evaluate
from dropserve.offline.report.charts import risk_coverage, svg
from dropserve.runtime.bundle.folder import read_manifest

SURVIVAL = {"constant": 1.0, "stochastic": 0.5}
CLASSES = "T-shirt,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
HELD_OUT = 5000


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, -1, header)

    images = values(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), values(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int64)


def trained(name: str, args: argparse.Namespace) -> tuple[ResNet, float]:
    """The network, and its seconds for each epoch."""
    saved = args.folder / f"{name}-{args.blocks}-{args.epochs}.pt"
    torch.manual_seed(0)
    network = ResNet(widths=(16, 32, 64), blocks=args.blocks, survival=SURVIVAL[name])
    if not saved.exists():
        images, labels = (array[:-HELD_OUT] for array in read(args.data, "train"))
        network.to(memory_format=torch.channels_last)
        began = time.perf_counter()
        train(network, images, labels, epochs=args.epochs, batch_size=128)
        seconds = (time.perf_counter() - began) / args.epochs
        torch.save({"weights": network.state_dict(), "seconds": seconds}, saved)
        return trained(name, args)
    stored = torch.load(saved)
    network.load_state_dict(stored["weights"])
    return network.eval(), stored["seconds"]


def write_data(args: argparse.Namespace) -> None:
    images, labels = read(args.data, "train")
    np.savez(args.folder / "held_out.npz", x=images[-HELD_OUT:], label=labels[-HELD_OUT:])
    images, labels = read(args.data, "t10k")
    np.savez(args.folder / "test.npz", x=images, label=labels)
    digits = torch.tensor(load_digits().images / 16, dtype=torch.float32)[:, None]
    enlarged = torch.nn.functional.interpolate(digits, size=28, mode="bilinear")
    np.save(args.folder / "digits.npy", enlarged.numpy())


def evaluated(name: str, network: ResNet, folder: Path) -> dict[str, dict]:
    """The reports on the test images, before and after calibration on the held-out ones."""
    bundle, fitted = folder / name, folder / f"{name}-calibrated"
    reports = {path: path.with_name(f"{path.name}-report") for path in (bundle, fitted)}
    if not bundle.exists():
        example = torch.from_numpy(np.load(folder / "digits.npy")[:4])
        export_model(network, example, bundle, task="classification", labels=CLASSES.split(","))
    if not fitted.exists():
        calibrate(bundle, folder / "held_out.npz", fitted)
    for path, report in reports.items():
        if not report.exists():
            evaluate(path, folder / "test.npz", report, unfamiliar=folder / "digits.npy")
    fit = read_manifest(fitted).calibration.outputs["output"]
    return {"fit": {"samples": fit.temperature, "mean": fit.mean_temperature}} | {
        kind: json.loads((report / "report.json").read_text())
        for kind, report in zip(("exported", "calibrated"), reports.values(), strict=True)
    }


def print_table(seconds: dict[str, float], reports: dict[str, dict[str, dict]]) -> None:
    print("| depth | s/epoch | answers | error | nll | ece | errors found | digits found |")
    print("|---|---|---|---|---|---|---|---|")
    for name, report in reports.items():
        sides = {
            "plain": report["exported"]["plain"],
            "sampled": report["exported"]["sampled"],
            "calibrated": report["calibrated"]["sampled"],
        }
        for side, m in sides.items():
            found = m["error_auroc"]["confidence"], m["unfamiliar_auroc"]["entropy"]
            print(
                f"| {name} | {seconds[name]:.1f} | {side} | {1 - m['accuracy']:.2%} "
                f"| {m['nll']:.3f} | {m['ece']:.3f} | {found[0]:.3f} | {found[1]:.3f} |"
            )
    for name, report in reports.items():
        sampled, fitted = report["exported"]["sampled"], report["calibrated"]["sampled"]
        print(f"\n{name}: errors found", sampled["error_auroc"])
        print(f"{name}: digits found", sampled["unfamiliar_auroc"])
        print(f"{name}: temperatures", report["fit"])
        print(f"{name}: coverage", fitted["conformal_coverage"], "size", fitted["conformal_size"])


def plot(reports: dict[str, dict[str, dict]], path: Path) -> None:
    curves = {}
    for name, report in reports.items():
        for side in ("plain", "sampled"):
            curves[f"{name} depth, {side}"] = report["exported"][side]["risk_coverage"][
                "confidence"
            ]
    figure = risk_coverage(curves, "error rate of those kept")
    figure.axes[0].set_title("Fashion-MNIST: errors fall as doubtful images are set aside")
    path.write_bytes(svg(figure))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the weights, bundles and reports")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--blocks", type=int, default=3, help="in each of three stages")
    parser.add_argument("--train", choices=SURVIVAL, help="train this network, and stop")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"{args.data} is missing. Install the package dataset-fashion-mnist.")
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.train:
        print(f"{args.train}: {trained(args.train, args)[1]:.1f} s for each epoch")
        return
    networks = {name: trained(name, args) for name in SURVIVAL}
    write_data(args)
    run = f"{args.blocks}-{args.epochs}"
    reports = {n: evaluated(f"{n}-{run}", net, args.folder) for n, (net, _) in networks.items()}
    print_table({name: seconds for name, (_, seconds) in networks.items()}, reports)
    plot(reports, args.folder / "fashion-mnist.svg")


if __name__ == "__main__":
    main()
