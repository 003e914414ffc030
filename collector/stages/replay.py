"""Sends dead letters to a running collector again, each to the one sink that could not take it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import SystemRandom
from typing import Any

from collector.client.base import make_channel
from collector.client.courier import Courier
from collector.client.ledger import Ledger
from collector.errors import FlushTimeout, Refused
from collector.limits import MIB
from collector.spool.dead import DeadLetters
from collector.transport import background
from collector.transport.address import Address
from collector.wire.record import Record, renumber


def replay(
    letters: DeadLetters, paths: Sequence[Path], address: Address, sink: str, timeout: float
) -> None:
    """A letter keeps its id under a new writer, and is deleted once it is back in the spool."""
    ledger = Ledger(MIB)
    channel, loop = make_channel(address), background.loop()
    courier = Courier(channel, ledger, loop, SystemRandom(), destination=str(address), sink=sink)
    background.call(courier.open)
    try:
        for path in paths:  # one at a time, so that a kill can repeat no more than one
            record = letters.read(path).record
            courier.submit({"id": record.id}, partial(_renumbered, record), len(record.data))
            try:
                ledger.when(lambda: not ledger.unsettled).result(timeout)
            except TimeoutError:
                problem = ledger.problem or "its spool is full"
                raise FlushTimeout(f"{address} took nothing in {timeout:g} s: {problem}") from None
            if ledger.refusals:
                raise Refused(f"{address} refused {ledger.refusals[0]}")
            letters.remove(path)
    finally:
        background.submit(courier.close()).result()


def _renumbered(record: Record, header: dict[str, Any]) -> bytes:
    return renumber(record, header["writer"], header["seq"])
