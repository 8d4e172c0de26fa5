"""Show how far a job has come."""

import os

from tqdm import tqdm


def progress_bar(total: int, title: str, shown: bool, unit: str = "rows") -> tqdm:
    # A log keeps every redraw, so it gets few.
    pause = 0.1 if os.isatty(2) else 10
    return tqdm(desc=title, total=total, unit=f" {unit}", disable=not shown, mininterval=pause)
