"""The rate of `dropserve score` beside the same model in process, and its peak memory.

    python benchmarks/scoring.py FOLDER [--rows 600] [--part rate|tables]

FOLDER keeps the bundles and the data between runs.
"""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

import dropserve
from dropserve.cli.local_server import COMMAND

BATCH_SIZES = (1, 6, 32)


def prepare(folder: Path, rows: int) -> None:
    if not (folder / "resnet18").exists():
        source = "timm:resnet18", "--random-weights", "--no-uncertainty"
        subprocess.run([*COMMAND, "export", *source, "-o", folder / "resnet18"], check=True)
    if not (folder / "mlp").exists():
        source = "dropserve.models:MLP", "--random-weights", "--task", "classification"
        shape = "--input", "x:float32[batch,64]"
        subprocess.run([*COMMAND, "export", *source, *shape, "-o", folder / "mlp"], check=True)
    random = np.random.default_rng(0)
    if not (folder / f"{rows}.npy").exists():
        (folder / f"{rows}").mkdir(exist_ok=True)
        for k in range(rows):
            coarse = Image.fromarray(random.integers(256, size=(60, 80, 3), dtype=np.uint8))
            coarse.resize((500, 375)).save(folder / f"{rows}/{k}.jpg", quality=90)
        np.save(folder / f"{rows}.npy", random.standard_normal((rows, 3, 224, 224), np.float32))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(bundle: Path, data: Path, result: str) -> tuple[float, float]:
    """The whole command's seconds, start-up included, and its peak megabytes."""
    arguments = [*COMMAND, "score", bundle, data, "-o", data.with_name(result), "--quiet"]
    began = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        # The usage that wait() reports would start from this process's own peak.
        peak = 0.0
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = float(line.split()[1]) / 1024 if line.startswith("VmHWM") else peak
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def rate(folder: Path, rows: int, rounds: int) -> None:
    from dropserve.offline.score import score

    bundle, array_file, images = folder / "resnet18", folder / f"{rows}.npy", folder / f"{rows}"
    model, arrays, paths = dropserve.load(bundle), np.load(array_file), sorted(images.iterdir())

    def in_process(items: list[Path] | np.ndarray, size: int) -> float:
        starts = range(0, len(items), size)
        return seconds(lambda: [model.predict(items[k : k + size]) for k in starts])

    size = min(BATCH_SIZES, key=lambda size: min(in_process(arrays[:64], size) for _ in range(2)))
    print(f"ResNet-18, {rows} rows, {os.cpu_count()} cores; in process at its best batch, {size}")
    print("| input | in process, rows/s | `score()` | the whole command |\n|---|---|---|---|")
    for title, items, data in (("`.npy`", arrays, array_file), ("JPEG files", paths, images)):
        times = [
            (
                in_process(items, size),
                seconds(lambda data=data: score(bundle, data, folder / "out.parquet")),
                command(bundle, data, "out.parquet")[0],
            )
            for _ in range(rounds)
        ]
        base, *ours = map(statistics.median, zip(*times, strict=True))
        cells = " | ".join(f"{rows / took:.1f} ({base / took:.0%})" for took in ours)
        print(f"| {title} | {rows / base:.1f} | {cells} |", flush=True)


def tables(folder: Path) -> None:
    print("\nAn MLP on 64 columns, the whole command")
    print("| input and result | rows | seconds | peak MB |\n|---|---|---|---|")
    for suffix, write in ((".parquet", pa.parquet.write_table), (".csv", pa.csv.write_csv)):
        for rows in (50_000, 500_000):
            data = folder / f"table{rows}{suffix}"
            if not data.exists():
                values = np.random.default_rng(0).standard_normal((64, rows), np.float32)
                write(pa.table({f"x{k}": column for k, column in enumerate(values)}), data)
            took, peak = command(folder / "mlp", data, f"out{suffix}")
            print(f"| `{suffix}` | {rows:,} | {took:.1f} | {peak:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--part", choices=("rate", "tables"), help="default: both")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    prepare(args.folder, args.rows)
    if args.part != "tables":
        rate(args.folder, args.rows, args.rounds)
    if args.part != "rate":
        tables(args.folder)


if __name__ == "__main__":
    main()
