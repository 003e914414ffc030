"""Bytes become text here, for every table, settings file and key file that a user writes."""

import math

from collector.errors import DamagedData, UsageError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 by their byte-order mark
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]


def decode_text(data: bytes, name: object) -> str:
    """The text of the file called `name`, without its byte-order mark.

    Valid UTF-8 is read as UTF-8, unless a zero among its first four bytes marks it as UTF-16.
    Other text may be UTF-16, UTF-32 or Windows-1252.
    """
    from charset_normalizer import from_bytes  # slow to import, and most actors need none

    # The library rates how natural a sample of each reading looks, and so takes some short UTF-8
    # files for Windows-1252. Given no sample, it takes the first encoding in which all bytes are
    # valid. UTF-16 without a byte-order mark, which release 0.1.0 reads, is often valid UTF-8 too,
    # and needs the rating to tell its byte order. No one set of arguments gets both right.
    is_wide = 0 in data[:4]
    match = from_bytes(
        data,
        cp_isolation=_WIDE_ENCODINGS if is_wide else _ENCODINGS,
        steps=1,
        chunk_size=512 if is_wide else 0,
        threshold=math.inf,
        preemptive_behaviour=False,  # a cell that says "charset=..." declares nothing
    ).best()
    if match is None:
        raise UsageError(
            f"{name} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: save it as UTF-8"
        )
    return str(match)


class ChangedLineEnds(DamagedData):
    """One of our text files was converted for Windows, so its checksums and offsets are off."""


def check_line_ends(end: bytes, name: object = None) -> None:
    """`end` is the end of a file, or of a line, that we wrote. We end each with a bare LF."""
    if end.endswith(b"\r\n"):
        raise ChangedLineEnds(
            f"{'' if name is None else f'{name}: '}its line ends were changed to CRLF, as Git and "
            "editors do on Windows: restore the original, or change them back with dos2unix"
        )
