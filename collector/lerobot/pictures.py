"""LeRobot's `image` features, which hold an image file in each row of the table."""

from collections.abc import Iterable
from io import BytesIO

import numpy as np
import pyarrow as pa

from collector.display import printable
from collector.errors import DamagedData, needs_extra
from collector.trajectory import Array

with needs_extra("lerobot"):
    from PIL import Image

_FORMATS = ("PNG", "JPEG", "TIFF")  # depth is TIFF


def as_png(images: Iterable[Array]) -> pa.Array:
    """From uint8 [H, W, 3] or [H, W]."""
    files = []
    for image in images:
        # Higher levels take several times as long, and save little on a camera's noise.
        Image.fromarray(image).save(file := BytesIO(), "PNG", compress_level=1)
        files.append(file.getvalue())
    columns = [pa.array(files, pa.binary()), pa.nulls(len(files), pa.string())]
    return pa.StructArray.from_arrays(columns, ["bytes", "path"])


def decode_pictures(column: pa.ChunkedArray) -> Array:
    """[T, H, W, C], in the dtype of the files. Raises `DamagedData`."""
    images = None
    for row, cell in enumerate(column):
        image = _decode(cell.as_py(), row)
        if images is None:
            images = np.empty((len(column), *image.shape), image.dtype)
        if (image.shape, image.dtype) != (images.shape[1:], images.dtype):
            raise DamagedData(f"the image in row {row} is not of the size and type of the first")
        images[row] = image
    assert images is not None
    return images


def _decode(cell: object, row: int) -> Array:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(data, bytes):
        raise DamagedData(f"row {row} holds no image")
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = printable(str(error).partition(" <")[0], 100)
        raise DamagedData(f"the image in row {row} does not decode: {cause}") from None
