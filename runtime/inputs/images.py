"""Decode images and prepare them as timm, torchvision and transformers do, without torch."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ...errors import InputError
from ..bundle.manifest import ImagePreprocessing
from .pixels import has_deep_colour, model_pixels

FORMATS = ("JPEG", "PNG", "WEBP")
MAX_PIXELS = 80_000_000
# A sliver of an image is small as it arrives, and huge once its shorter side has been scaled up.
MAX_RESIZED_PIXELS = 16_000_000


@dataclass(frozen=True)
class ImagePreprocessor:
    record: ImagePreprocessing
    kind: ClassVar[Literal["image"]] = "image"

    def __call__(self, items: Any, *, truncate: bool = False) -> dict[str, np.ndarray]:
        items = items if isinstance(items, list | tuple) else [items]
        if not items:
            raise InputError("There is no image. Send at least one.")
        rows = []
        for index, item in enumerate(items):
            name = f"Image {index + 1} of {len(items)}" if len(items) > 1 else "The image"
            rows.append(self._prepare(_decode(item, name, self.record), name))
        return self._stack(rows)

    def _prepare(self, image: Image.Image, name: str) -> np.ndarray:
        record = self.record
        border = tuple(round(255 * mean) for mean in record.mean) if record.fit == "contain" else 0
        image = placed(image, record, name, record.interpolation, border)
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= np.float32(record.scale)
        pixels -= np.array(record.mean, np.float32)[:, None, None]
        pixels /= np.array(record.std, np.float32)[:, None, None]
        return pixels

    def _stack(self, rows: list[np.ndarray]) -> dict[str, np.ndarray]:
        record = self.record
        if record.mask is None:
            for index, row in enumerate(rows):
                if row.shape != rows[0].shape:
                    raise InputError(
                        f"Image {index + 1} has other proportions than image 1, and this model "
                        "keeps them, so the two cannot share a batch. Send them separately."
                    )
            return {record.input: np.stack(rows)}
        shape = np.max([row.shape for row in rows], axis=0)
        pixels = np.zeros((len(rows), *shape), np.float32)
        mask = np.zeros((len(rows), *shape[1:]), np.int64)
        for index, row in enumerate(rows):
            _, height, width = row.shape
            pixels[index, :, :height, :width] = row
            mask[index, :height, :width] = 1
        return {record.input: pixels, record.mask: mask}


def header_sizes(
    item: object, record: ImagePreprocessing
) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Its height and width, and those once resized. None where preparing it will refuse it."""
    try:
        width, height = _open(item, "The image").size
        resized = _resized(height, width, record)
    except Exception:  # Pillow's parsers raise many kinds on a damaged file.
        return None
    fits = height * width <= MAX_PIXELS and 0 < resized[0] * resized[1] <= MAX_RESIZED_PIXELS
    return ((height, width), resized) if fits else None


def placed(
    image: Image.Image, record: ImagePreprocessing, name: str, interpolation: str, border: Any
) -> Image.Image:
    """Resized and cropped. `border` fills what the image leaves of the crop."""
    height, width = _resized(image.height, image.width, record)
    if not 0 < height * width <= MAX_RESIZED_PIXELS:
        raise InputError(
            f"{name} is too narrow: its {image.width}x{image.height} pixels would be resized "
            f"to {width}x{height}, and the limit is {MAX_RESIZED_PIXELS:,} pixels. Crop it."
        )
    image = image.resize((width, height), Image.Resampling[interpolation.upper()])
    if record.crop is None:
        return image

    def offset(spare: int) -> int:
        return round(spare / 2) if spare > 0 and record.crop_rounding == "even" else int(spare / 2)

    canvas = Image.new(image.mode, record.crop[::-1], border)
    canvas.paste(image, (-offset(width - canvas.width), -offset(height - canvas.height)))
    return canvas


def _decode(item: object, name: str, record: ImagePreprocessing) -> Image.Image:
    """The item upright, in the model's channels, at eight bits each."""
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        image = _open(item, name)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        if not image.width * image.height:
            raise InputError(f"{name} has no pixels.")
        deep_colour = has_deep_colour(image)
        # The caller's own image is left as it was; one that we opened needs no copy.
        upright = ImageOps.exif_transpose(image, in_place=image is not item) or image
        return model_pixels(upright, name, record, deep_colour=deep_colour)
    except InputError, MemoryError:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a JPEG, PNG or WebP file. Convert it to one.") from None
    except Exception as error:  # Pillow's parsers raise many kinds on a damaged file.
        raise InputError(f"{name} is damaged or cut short: {error}.") from None


def _open(item: object, name: str) -> Image.Image:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, os.PathLike):
        path = Path(item)
        try:
            item = path.read_bytes()
        except OSError as error:
            raise InputError(f"{name} cannot be read from {path}: {error.strerror}.") from None
    if isinstance(item, bytes | bytearray | memoryview):
        return Image.open(io.BytesIO(item), formats=FORMATS)
    if isinstance(item, str):
        raise InputError(
            f"{name} is a string, which is never read as a path or a URL. This model takes "
            "images: send the file's bytes or, in Python, a pathlib.Path or a Pillow image."
        )
    raise InputError(
        f"{name} is of type {type(item).__name__}. Pass a file's bytes, a pathlib.Path or a "
        "Pillow image."
    )


def _resized(height: int, width: int, record: ImagePreprocessing) -> tuple[int, int]:
    if record.fit == "stretch":
        return record.size
    if record.fit in ("cover", "contain"):
        choose = min if record.fit == "cover" else max
        ratio = choose(height / record.size[0], width / record.size[1])
        return round(height / ratio), round(width / ratio)
    short, long = sorted((height, width))
    wanted: float = record.size[0]
    if record.fit == "bounded" and long / short * wanted > record.size[1]:
        wanted = record.size[1] * short / long
    if round(wanted) != short:
        short, long = round(wanted), int(wanted * long / short)
    return (short, long) if height <= width else (long, short)
