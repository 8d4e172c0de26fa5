"""Bring an image to the model's channels at eight bits each, unless that loses the picture."""

import numpy as np
from PIL import Image

from ...errors import InputError
from ..bundle.manifest import ImagePreprocessing

# Sensors put up to this many bits into a 16-bit file, and the file does not say how many.
SENSOR_BITS = 14
# Transparency is judged on a grid of at most this many pixels a side.
GRID = 256
# Colours that differ by no more than this look the same.
SAME_COLOUR = 8


def has_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow will keep only the high byte of each value. Ask before the image is loaded."""
    modes = ("RGB;16B", "RGBA;16B", "LA;16B")
    return any(tile.args in modes for tile in getattr(image, "tile", ()))


def model_pixels(
    image: Image.Image, name: str, record: ImagePreprocessing, *, deep_colour: bool
) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _from_deep_grey(np.asarray(image), name)
    elif image.mode in ("I", "F"):
        raise InputError(
            f"{name} has 32-bit pixels, whose range is not known. Convert it to 8 or 16 bits."
        )
    elif deep_colour and np.asarray(image)[..., :3].max() < 16:
        raise _unknown_depth(name, 12)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if record.alpha == "white":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        elif _drawn_in_alpha(image):
            raise InputError(
                f"{name} is drawn in its transparency, which this model's preparation drops, so "
                "the model would see a blank. Save it on the background that the model was "
                "trained with."
            )
    mode = "L" if len(record.mean) == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _from_deep_grey(values: np.ndarray, name: str) -> Image.Image:
    """Pillow keeps values up to 255 and clips the rest, which would turn a deeper picture white."""
    bits = int(values.max()).bit_length()
    # An 8-bit picture is widened by repeating each byte, and may be as dark as it likes.
    if 8 < bits <= SENSOR_BITS and (values % 257).any():
        raise _unknown_depth(name, bits)
    return Image.fromarray((values if bits <= 8 else values >> 8).astype(np.uint8))


def _unknown_depth(name: str, bits: int) -> InputError:
    return InputError(
        f"{name} is a 16-bit image whose values need at most {bits} bits, so which value is white "
        "is not known. Scale it to 8 bits, as was done for training."
    )


def _drawn_in_alpha(image: Image.Image) -> bool:
    """Whether most of what shows has the one colour that lies under the transparent part."""
    size = min(image.width, GRID), min(image.height, GRID)
    pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST), np.int16).reshape(-1, 4)
    colours, ink = pixels[:, :3], pixels[:, 3] - pixels[:, 3].min()
    same = (abs(colours - np.median(colours[ink == 0], axis=0)) <= SAME_COLOUR).all(axis=1)
    # A picture that is nearly all ink, as with rounded corners, loses nothing.
    shaped = (ink < ink.max() / 2).mean() > 0.1
    return bool(shaped and same[ink == 0].mean() > 0.9 and ink[same].sum() > ink.sum() / 2)
