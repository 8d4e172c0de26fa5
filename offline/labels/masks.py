"""Read a segmentation's labels from image files, cut as the model's own images are."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ...errors import InputError
from ...runtime.bundle.manifest import ImagePreprocessing
from ...runtime.inputs.images import MAX_PIXELS, placed

# JPEG would blur the classes' numbers.
SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")


def read_masks(paths: list[Path], record: ImagePreprocessing | None) -> np.ndarray:
    """Each pixel's value, as [rows, height, width]. It is NaN on a border that `record` adds."""
    masks = [_read(path, record) for path in paths]
    if len({mask.shape for mask in masks}) > 1:
        raise InputError("The masks differ in size.")
    return np.stack(masks)


def _read(path: Path, record: ImagePreprocessing | None) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
            values = values[..., : 1 if image.mode == "LA" else 3]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The mask {path} cannot be read: {cause}.") from None
    if np.ptp(values.astype(np.float32), axis=2).any():
        raise InputError(
            f"The mask {path} is in colour. Save each pixel's class index, in grey or by a palette."
        )
    mask = Image.fromarray(values[..., 0].astype(np.float32))
    return np.asarray(placed(mask, record, "The mask", "nearest", np.nan) if record else mask)
