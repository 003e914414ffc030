"""A Parquet file in which every byte is under a checksum, and a row group can be read alone.

Parquet's own checksums leave out page headers and the footer. So the footer's `collector.seal` is
JSON with the rows, bytes and xxh3-64 of each row group, and ends in a checksum of the footer.
"""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.shards import SCHEMA_VERSION
from collector.formats.shards.lines import dumps

_MAGIC = b"PAR1"
_END_BYTES = 8  # the footer's size, and the magic again
_KEY = b"collector.seal"
_MARK = b'"footer_checksum":"'  # users' names stand before it in the footer, never after
_DIGITS = 16


def _around_checksum(footer: bytes) -> tuple[bytes, bytes, bytes]:
    start = footer.rfind(_MARK) + len(_MARK)
    return footer[:start], footer[start : start + _DIGITS], footer[start + _DIGITS :]


def encode(
    schema: pa.Schema, tables: Iterable[pa.Table], details: Mapping[str, Any]
) -> Iterator[bytes]:
    """The file's bytes, with a row group for each table. `details` go into the seal."""
    sink = io.BytesIO()

    def drain() -> bytes:
        data = sink.getvalue()
        sink.seek(0)
        sink.truncate()
        return data

    blocks = []
    # Statistics and dictionaries would lengthen the footer, which every look-up has to parse.
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=["group_id"],
    ) as writer:
        yield drain()
        for table in tables:
            writer.write_table(table, row_group_size=len(table))
            yield (data := drain())
            blocks.append((len(table), len(data), xxh3_64_hexdigest(data)))
        seal = {"schema_version": SCHEMA_VERSION, **details, "blocks": blocks}
        writer.add_key_value_metadata({_KEY: dumps(seal | {"footer_checksum": "0" * _DIGITS})})
    before, _, after = _around_checksum(drain())
    yield before + xxh3_64_hexdigest(before + after).encode() + after


class SealedFile:
    """Reads only by offset and starts no thread, so it also works in a forked process."""

    def __init__(self, path: Path) -> None:
        size = path.stat().st_size
        self._file = pa.OSFile(str(path))
        end = self._file.read_at(_END_BYTES, max(0, size - _END_BYTES))
        footer_size = int.from_bytes(end[:4], "little") + _END_BYTES
        if end[4:] != _MAGIC or self._file.read_at(4, 0) != _MAGIC or footer_size > size:
            raise DamagedData("it is cut short, or is not a Parquet file")
        before, stored, after = _around_checksum(
            self._file.read_at(footer_size, size - footer_size)
        )
        if stored != xxh3_64_hexdigest(before + after).encode():
            raise DamagedData("its footer does not match its checksum")
        self._parquet = pq.ParquetFile(self._file, pre_buffer=False)
        self.details = json.loads(self._parquet.metadata.metadata[_KEY])
        if (version := self.details["schema_version"]) > SCHEMA_VERSION:
            raise NewerFormat("this Parquet file", version, SCHEMA_VERSION)
        self._blocks = self.details["blocks"]
        self.first_rows = [0, *accumulate(rows for rows, _, _ in self._blocks)]  # then the total
        self._offsets = list(accumulate((size for _, size, _ in self._blocks), initial=len(_MAGIC)))
        if self._offsets[-1] + footer_size != size:
            raise DamagedData("it is not of the size that was written")

    def block(self, number: int) -> pa.Table:
        _, size, checksum = self._blocks[number]
        if xxh3_64_hexdigest(self._file.read_at(size, self._offsets[number])) != checksum:
            raise DamagedData(f"row group {number} does not match its checksum")
        return self._parquet.read_row_group(number, use_threads=False)
