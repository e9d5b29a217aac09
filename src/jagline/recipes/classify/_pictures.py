"""Image files to bytes of one shape, through Pillow."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from statistics import median_low
from typing import Any

import numpy as np

from jagline import JaglineError
from jagline.formats import InputFile
from jagline.util._errors import import_extra

SUFFIX = r"\.(?i:jpe?g|png|bmp|gif|tiff?|webp|p[bgp]m)"
_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # some of Pillow's others start outside programs
_GREY_BANDS = {"1", "L", "I", "F"}
_LARGEST_DEFAULT_SIDE = 256


class UnreadableImage(JaglineError):
    pass


def is_picture(file: InputFile) -> bool:
    """The name counts too, so that a damaged image is reported and not passed over."""
    if re.search(f"{SUFFIX}$", file.name):
        return True
    with file.open() as stream:
        return bool(_MAGIC.match(stream.read(12)))


def common_shape(files: Iterable[InputFile]) -> tuple[int, int, int] | None:
    """The images' own shape if they share a small one, else a square. Only their headers are read."""
    sizes, colour = [], False
    for file in files:
        with suppress(UnreadableImage), _opened(file) as image:  # it is reported when it is decoded
            sizes.append(image.size)
            colour |= image.getbands()[0] not in _GREY_BANDS
    if not sizes:
        return None
    width, height = sizes[0]
    if len(set(sizes)) > 1 or max(width, height) > _LARGEST_DEFAULT_SIDE:
        width = height = min(_LARGEST_DEFAULT_SIDE, median_low(map(min, sizes)))
    return 3 if colour else 1, height, width


def decoded(file: InputFile, shape: tuple[int, int, int]) -> np.ndarray:
    pillow = import_extra("PIL.Image", "images")
    with _opened(file) as image:
        image.draft(None, (2 * max(shape[1:]),) * 2)  # a large JPEG decodes several times faster at a part of its size
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise UnreadableImage("its pixels are floats or signed or 32-bit integers; save it with 8 or 16 bits")
        image = import_extra("PIL.ImageOps", "images").exif_transpose(image)
        if image.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return _fitted(image, shape)


def reshaped(images: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if images.shape[1:] == shape:
        return images
    from_array = import_extra("PIL.Image", "images").fromarray
    planes = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return np.stack([_fitted(from_array(np.ascontiguousarray(image)), shape) for image in planes])


def _fitted(image: Any, shape: tuple[int, int, int]) -> np.ndarray:
    """Scaled to cover the shape, and cut to it around the centre."""
    channels, height, width = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = import_extra("PIL.ImageOps", "images").fit(image, (width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "images")
    with file.open() as stream:
        try:
            with pillow.open(stream if stream.seekable() else io.BytesIO(stream.read()), formats=_FORMATS) as image:
                yield image
        except pillow.UnidentifiedImageError:
            raise UnreadableImage(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
            raise UnreadableImage(f"the image cannot be decoded ({error})") from error
