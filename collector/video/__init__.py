"""All that uses a codec: one decoder, one encoder, and video files.

`form`, `timeline` and `files` need no PyAV. Import the others only where a codec is needed.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
