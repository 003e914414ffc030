"""All that uses a codec: one decoder, one encoder, and video files.

`decoding`, `encoding`, `mp4` and `reading` load PyAV, so import them only to use a codec.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
