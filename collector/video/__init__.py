"""All that uses a codec: one decoder, one encoder, and video files.

`form`, `order`, `timeline` and `files` need no PyAV. Import the others only to use a codec.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
