import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sourcing import encoded, picture

from dropserve import InputError
from dropserve.runtime.bundle.manifest import ImagePreprocessing
from dropserve.runtime.inputs.images import ImagePreprocessor
from dropserve.runtime.inputs.preprocessing import is_raw


def preparer(**fields):
    """By default it changes no pixel of an image that is 8 high and 12 wide."""
    plain = {"fit": "shorter", "size": (8, 8), "mean": (0, 0, 0), "std": (1, 1, 1), "scale": 1}
    return ImagePreprocessor(ImagePreprocessing(input="x", interpolation="box", **plain | fields))


def pixels(item, **fields):
    return preparer(**fields)(item)["x"][0].transpose(1, 2, 0)


def test_bytes_paths_and_pillow_images_give_the_same_row(tmp_path):
    image = picture(12, 8)
    image.save(tmp_path / "a.png")
    items = [image, encoded(image), tmp_path / "a.png", encoded(image, "WEBP", lossless=True)]
    rows = preparer()(items)["x"]
    assert rows.dtype == np.float32
    np.testing.assert_array_equal(rows.transpose(0, 2, 3, 1), [np.asarray(image)] * 4)


def flat(mode, colour):
    return Image.new(mode, (12, 8), colour)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (encoded(flat("L", 90)), (90, 90, 90)),
        (encoded(flat("1", 1)), (255, 255, 255)),
        (encoded(flat("LA", (90, 7))), (90, 90, 90)),
        (encoded(flat("I;16", 90 * 257)), (90, 90, 90)),
        (encoded(flat("RGB", (10, 200, 30)).quantize()), (10, 200, 30)),
        (encoded(flat("RGB", (10, 200, 30)).quantize(), transparency=b"\x80"), (10, 200, 30)),
        (encoded(flat("RGBA", (10, 200, 30, 0))), (10, 200, 30)),
        (encoded(flat("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
    ],
    ids=["grey", "1-bit", "grey alpha", "16-bit", "palette", "palette alpha", "alpha", "CMYK"],
)
def test_every_pixel_format_becomes_its_colour(file, colour):
    np.testing.assert_array_equal(pixels(file), np.broadcast_to(colour, (8, 12, 3)))


def test_transparency_lies_over_white_where_the_source_does_that():
    assert (pixels(encoded(flat("RGBA", (10, 200, 30, 0))), alpha="white") == 255).all()


RAMP = np.linspace(0, 1, 96).reshape(8, 12)


def deep(most):
    return Image.fromarray((RAMP * most).astype(np.uint16))


def deep_colour(most):
    """Pillow cannot write 16 bits of colour."""
    rows = (RAMP * most).repeat(3, axis=1).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 12, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_16_bits_that_hold_8_are_what_pillow_makes_of_them():
    assert (pixels(encoded(deep(255))) == np.asarray(deep(255).convert("RGB"))).all()
    assert pixels(encoded(deep(255))).max() == 255


def test_16_bits_that_are_all_used_keep_their_shades():
    for file in encoded(deep(65535)), deep_colour(65535):
        np.testing.assert_allclose(pixels(file)[..., 0], RAMP * 255, atol=1)
    assert (pixels(encoded(flat("I;16", 9 * 257))) == 9).all()


def test_16_bits_whose_white_is_unknown_are_refused():
    greys = [encoded(deep(2**bits - 1)) for bits in (10, 12, 14)]
    for file in *greys, deep_colour(255), deep_colour(4095):
        with pytest.raises(InputError, match="which value is white"):
            pixels(file)


def drawing(mode, ground, ink):
    image = Image.new(mode, (600, 400), ground)
    ImageDraw.Draw(image).line((20, 20, 500, 380), ink, 3)
    return image


@pytest.mark.parametrize(
    "image",
    [
        drawing("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)),
        drawing("RGBA", (255, 255, 255, 0), (255, 255, 255, 200)),
        drawing("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)).quantize(),
        drawing("LA", (0, 0), (0, 255)),
    ],
)
def test_a_drawing_that_would_vanish_with_its_transparency_is_refused(image):
    with pytest.raises(InputError, match="drawn in its transparency"):
        pixels(encoded(image))


def test_a_drawing_that_outlives_its_transparency_is_kept():
    black = drawing("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))
    assert np.ptp(pixels(encoded(black), alpha="white"))
    red = drawing("RGBA", (0, 0, 0, 0), (200, 0, 0, 255))
    np.testing.assert_array_equal(pixels(encoded(red)), pixels(red.convert("RGB")))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
def test_an_image_is_turned_upright_by_its_exif(format):
    sideways = picture(8, 12)
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = pixels(encoded(sideways, format, lossless=True))
    upright = pixels(encoded(sideways, format, lossless=True, exif=exif))
    np.testing.assert_array_equal(upright, np.rot90(stored, -1))


def test_a_grey_model_gets_one_channel():
    assert pixels(flat("RGB", (90, 90, 90)), mean=(10,), std=(2,)).tolist() == [[[40]] * 12] * 8


def header_only(width, height):
    """A PNG that claims a size, and holds the pixels of a much smaller one."""
    file = bytearray(encoded(flat("L", 0)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("item", "message"),
    [
        (header_only(9000, 9000), "limit of 80,000,000 pixels"),
        (header_only(10_000, 10_000), "limit of 80,000,000 pixels"),
        (header_only(60_000, 60_000), "limit of 80,000,000 pixels"),
        (encoded(Image.new("L", (1, 300_000))), "too narrow"),
        (encoded(picture(12, 8), "GIF"), "not a JPEG, PNG or WebP"),
        (encoded(picture(12, 8), "TIFF"), "not a JPEG, PNG or WebP"),
        (b"", "not a JPEG, PNG or WebP"),
        (encoded(picture(64, 64), "JPEG")[:1500], "damaged or cut short"),
        (flat("F", 0.5), "32-bit"),
        ("cat.png", "never read as a path or a URL"),
        (7, "of type int"),
        (picture(8, 12), "other proportions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place(item, message):
    with pytest.raises(InputError, match=f"Image 2.*{message}"):
        preparer()([picture(12, 8), item])


def test_a_missing_file_and_an_empty_list_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        preparer()(tmp_path / "none.png")
    with pytest.raises(InputError, match="no image"):
        preparer()([])


FILES = [encoded(picture(12, 8), format) for format in ("PNG", "JPEG", "WEBP")]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(FILES), st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_a_corrupted_file_gives_a_row_or_an_input_error(file, position, noise):
    position %= len(file)
    corrupted = file[:position] + noise + file[position + len(noise) :]
    try:
        shape = pixels(corrupted, fit="stretch").shape
    except InputError:
        return
    assert shape == (8, 8, 3)


def test_raw_inputs_are_told_from_arrays(tmp_path):
    raw = ["text", ["text"], [("a", "b")], b"", [tmp_path], picture(2, 2), (picture(2, 2),)]
    arrays = [np.zeros(2), [1.0], [[1.0]], {"x": [1.0]}, (np.zeros(2),), [], None]
    assert all(map(is_raw, raw))
    assert not any(map(is_raw, arrays))
