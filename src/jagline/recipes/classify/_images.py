"""Images from image files through Pillow, from arrays, from MNIST's idx files and from CIFAR's binary files."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from statistics import median_low
from typing import IO, Any

import numpy as np
import pyarrow as pa

from jagline import JaglineError
from jagline.formats import InputFile, input_files
from jagline.formats._input_file import damaged, head
from jagline.formats._tables import is_typed_table
from jagline.recipes._text import uncompressed_name
from jagline.recipes.classify._options import LARGEST_SIDE
from jagline.recipes.classify._rows import ExampleRows, Form
from jagline.util._errors import import_extra

Shape = tuple[int, int, int]  # channels, height, width

FEWEST_PIXELS = 16
SUFFIX = r"\.(?i:jpe?g|png|bmp|gif|tiff?|webp|p[bgp]m)"
_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # some of Pillow's others start outside programs
_GREY_BANDS = {"1", "L", "I", "F"}
_LARGEST_DEFAULT_SIDE = 256

IDX_IMAGES, IDX_LABELS = (b"\0\0\x08\x03", b"\0\0\x08\x04"), b"\0\0\x08\x01"
_CIFAR_PIXELS = 3 * 32 * 32
_CIFAR_CLASSES = {1: (10,), 2: (20, 100)}  # by the label bytes of a record; CIFAR-100 has a coarse and a fine label
_PIECE_BYTES = 8 << 20


class UnreadableImage(JaglineError):
    pass


def is_picture(file: InputFile) -> bool:
    """Whether a file is an image. Its name counts too, so that a damaged image is reported and not passed over."""
    return bool(re.search(f"{SUFFIX}$", file.name) or _MAGIC.match(head(file, 12)))


def common_shape(files: Iterable[InputFile]) -> Shape | None:
    """The images' own shape if they share a small one, else a square. Only the files' headers are read."""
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


def decoded(file: InputFile, shape: Shape) -> np.ndarray:
    """An image file as bytes of the given shape."""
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


def reshaped(images: np.ndarray, shape: Shape) -> np.ndarray:
    """Arrays of [images, channels, height, width], converted to the given shape."""
    if images.shape[1:] == shape:
        return images
    from_array = import_extra("PIL.Image", "images").fromarray
    planes = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return np.stack([_fitted(from_array(np.ascontiguousarray(image)), shape) for image in planes])


def _fitted(image: Any, shape: Shape) -> np.ndarray:
    """A Pillow image, scaled to cover the shape and cropped to it around the centre."""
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


def flat_shape(pixels: int, form: Form) -> Shape | None:
    """The shape of an image with this many values: grey or colour, of the form's size or else square."""
    sizes = [*([form.size] if form.size else []), *((math.isqrt(pixels // planes),) * 2 for planes in (1, 3))]
    shapes = ((channels, height, width) for height, width in sizes for channels in (1, 3))
    return next((shape for shape in shapes if math.prod(shape) == pixels), None)


def from_flat(pixels: np.ndarray, shape: Shape, form: Form) -> np.ndarray:
    """[images, values] as [images, channels, height, width]."""
    if form.interleaved:
        pixels = pixels.reshape(len(pixels), -1, shape[0]).transpose(0, 2, 1)
    return pixels.reshape(len(pixels), *shape)


def is_pillow(cell: Any) -> bool:
    return hasattr(cell, "getbands")


def image_in_memory(cell: Any, form: Form) -> np.ndarray:
    """An array, a tensor, a list, a Pillow image or a file's bytes, as bytes of the stored shape."""
    if isinstance(cell, dict):  # as Hugging Face's data sets hold an image
        cell = cell.get("bytes")
    if is_pillow(cell):  # by way of a file, so that transparency and 16 bits are treated alike
        cell.save(content := io.BytesIO(), "TIFF")
        cell = content.getvalue()
    if isinstance(cell, bytes):
        return decoded(InputFile("the image", partial(pa.BufferReader, cell)), form.shape)
    return reshaped(_planes(_as_bytes(cell), form)[None], form.shape)[0]


def _as_bytes(cell: Any) -> np.ndarray:
    try:
        values = np.asarray(cell.detach().cpu() if hasattr(cell, "detach") else cell)
        values = np.asarray([np.asarray(row.tolist()) for row in values]) if values.dtype == object else values
    except (AttributeError, TypeError, ValueError):
        values = np.empty(0)
    if not values.ndim or not values.size or values.dtype.kind not in "buif":
        raise UnreadableImage("the image is missing, or is not an array of numbers")
    if values.dtype.kind in "bf" and values.max() <= 1:
        values = values * 255.0
    if not (values.min() >= 0 and values.max() <= 255):
        raise UnreadableImage("pixels run from 0 to 255, or as floats from 0 to 1, and this image has others")
    return values if values.dtype == np.uint8 else np.rint(values).astype(np.uint8)


def _planes(values: np.ndarray, form: Form) -> np.ndarray:
    """An image as [channels, height, width], from that, [height, width, channels], [height, width] or a flat list."""
    if values.ndim == 1 and (shape := flat_shape(len(values), form)):
        return from_flat(values[None], shape, form)[0]
    if values.ndim == 2:
        return values[None]
    if values.ndim == 3 and (values.shape == form.shape or (len(values) in (1, 3) and values.shape[2] > 4)):
        return values
    if values.ndim == 3 and values.shape[2] in (1, 3):
        return values.transpose(2, 0, 1)
    raise UnreadableImage(f"an array of shape {values.shape} is no grey or RGB image; give [height, width, channels]")


def cifar_label_bytes(file: InputFile) -> int | None:
    """The label bytes of a record: 1 for CIFAR-10, 2 for CIFAR-100, or None for any other file.

    The files have no header, so they are recognised by the small number at the start of every record.
    """
    if re.match(rb"\x80[\x02-\x05][}\x95]", head(file, 4)):
        raise JaglineError(f"{file.name} is a pickle, which is never loaded; for CIFAR, use the binary version")
    if is_typed_table(file):
        return None
    limit = 64 * (_CIFAR_PIXELS + 2)
    start = np.frombuffer(head(file, limit), np.uint8)
    named = uncompressed_name(file.name.lower()).endswith(".bin")
    if len(start) <= _CIFAR_PIXELS or not (named or (start.max() > 127 and start.min() < 9)):
        return None
    fitting = [
        count
        for count, classes in _CIFAR_CLASSES.items()
        if all(start[place :: _CIFAR_PIXELS + count].max() < bound for place, bound in enumerate(classes))
    ]
    return min(fitting, key=lambda count: len(start) < limit and len(start) % (_CIFAR_PIXELS + count), default=None)


def read_cifar(file: InputFile, label_bytes: int) -> Iterator[ExampleRows]:
    width, done = _CIFAR_PIXELS + label_bytes, 0
    with file.open() as stream:
        while piece := stream.read(_PIECE_BYTES // width * width):
            if len(piece) % width:
                raise damaged(file.name, f"it ends within image {done + len(piece) // width + 1}")
            records = np.frombuffer(piece, np.uint8).reshape(-1, width)
            rows = _rows(file, done, records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1])
            rows.seen = {"format": "cifar"}
            yield rows
            done += len(records)


def read_idx_images(file: InputFile, labels: np.ndarray | None) -> Iterator[ExampleRows]:
    with file.open() as stream:
        count, height, width, channels = (*_idx_sizes(file, stream), 1)[:4]
        if channels not in (1, 3) or not 1 <= min(height, width) <= max(height, width) <= LARGEST_SIDE:
            raise damaged(file.name, f"it declares images of {height}x{width} with {channels} channels")
        if labels is not None and len(labels) != count:
            raise JaglineError(f"{file.name} has {count:,} images but {len(labels):,} labels; give its own labels file")
        pixels = height * width * channels
        at_once = math.ceil(_PIECE_BYTES / pixels)
        for done in range(0, count, at_once):
            wanted = min(at_once, count - done)
            if len(piece := stream.read(wanted * pixels)) < wanted * pixels:
                raise damaged(file.name, f"it ends within image {done + len(piece) // pixels + 1} of {count}")
            images = np.frombuffer(piece, np.uint8).reshape(wanted, height, width, channels).transpose(0, 3, 1, 2)
            yield _rows(file, done, images, None if labels is None else labels[done : done + wanted])
        if stream.read(1):
            raise damaged(file.name, f"it goes on after its {count} images")


def labels_beside(images: InputFile) -> InputFile | None:
    """For `t10k-images-idx3-ubyte.gz`, `t10k-labels-idx1-ubyte` in the same folder, compressed or not."""
    folder, slash, name = uncompressed_name(images.name).rpartition("/")
    other = re.sub("(?<=idx)[34]", "1", name.replace("image", "label").replace("Image", "Label"))
    for suffix in ("", ".gz", ".bz2", ".xz", ".zst") if other != name else ():
        with suppress(JaglineError):
            return next(input_files(f"{folder}{slash}{other}{suffix}"))
    return None


def labels_for(images: InputFile, given: Mapping[str, InputFile], *, only_images: bool) -> np.ndarray:
    """The labels of an idx file of images, from the file that is named like it, among those `given` or beside it."""
    alike = [file for name, file in given.items() if _stem(name) == _stem(images.name)]
    alone = list(given.values()) if only_images and len(given) == 1 else []
    file = next(iter(alike or alone), None) or labels_beside(images)
    if file is None:
        raise JaglineError(
            f"{images.name} has no labels file beside it, named as it is with 'labels' for 'images' and 'idx1' for "
            "'idx3'; put it there, or give both paths"
        )
    with file.open() as stream:
        (count,) = _idx_sizes(file, stream)
        labels = np.frombuffer(stream.read(), np.uint8)
    if len(labels) != count:
        raise damaged(file.name, f"it declares {count} labels and holds {len(labels)}")
    return labels


def _stem(name: str) -> str:
    return re.sub(r"images?|labels?|idx\d|ubyte|[-_.]", "", uncompressed_name(name.lower()))


def _idx_sizes(file: InputFile, stream: IO[bytes]) -> list[int]:
    magic = stream.read(4)
    if magic not in (*IDX_IMAGES, IDX_LABELS) or len(sizes := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise damaged(file.name, "it lacks an idx header")
    return np.frombuffer(sizes, ">u4").tolist()


def _rows(file: InputFile, done: int, images: np.ndarray, labels: np.ndarray | None) -> ExampleRows:
    return ExampleRows(
        content=images,
        labels=None if labels is None else labels.astype(str).tolist(),
        where=lambda row: f"{file.name}, image {done + row + 1}",
        usable=np.ones(len(images), bool),
    )
