"""The process that holds the connection to a viewer: `viewer_process.py URL APP RECORDING PARENT`.

It writes one byte when it is ready, and then one for each piece that the viewer has taken. A piece
on standard input is a length of 8 bytes, little-endian, and then a whole `.rrd`.
"""

import os
import sys
import threading
import time
from contextlib import suppress

import rerun as rr

_RETRY_SECONDS = 0.5


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_RETRY_SECONDS)
    os._exit(0)


def _deliver(stream: rr.RecordingStream, url: str, piece: bytes) -> None:
    stream.log_file_from_contents("piece.rrd", piece)
    while True:
        try:
            return stream.flush()
        except RuntimeError as error:
            time.sleep(_RETRY_SECONDS)
            # Rerun keeps trying a viewer that has never answered, but not one that went away.
            if "severed" in str(error):
                stream.connect_grpc(url)
                stream.log_file_from_contents("piece.rrd", piece)


def main(url: str, application_id: str, recording_id: str, parent: str) -> None:
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    stream = rr.RecordingStream(application_id, recording_id=recording_id, send_properties=False)
    source = sys.stdin.buffer
    with suppress(OSError):  # the parent has gone
        os.write(1, b".")
        stream.connect_grpc(url)  # with no viewer there, this alone takes 5 s
        while length := source.read(8):
            _deliver(stream, url, source.read(int.from_bytes(length, "little")))
            os.write(1, b".")
        stream.disconnect()  # or the viewer reports a broken connection
    os._exit(0)  # Rerun's exit handler would wait for the viewer


if __name__ == "__main__":
    main(*sys.argv[1:])
