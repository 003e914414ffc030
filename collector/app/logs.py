"""The collector's log, on standard error: one line for each event, as text or JSON."""

import json
import logging
from datetime import UTC, datetime

from collector.display import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            event = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(event | ({"trace": trace} if trace else {}))
        lines = [f"{time} {level:7} {message}", *(trace.splitlines() if trace else ())]
        return "\n".join(map(printable, lines))


def configure(level: str, style: str) -> None:
    """Other libraries stay at warnings: their debug lines may hold credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("collector").setLevel(level.upper())
