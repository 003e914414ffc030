import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from collector.errors import BadMessage
from collector.wire import chunks
from collector.wire.chunks import Assembler, cut, parse_chunk


def pieces(name, message, length):
    offsets = range(0, max(len(message), 1), length)
    return [parse_chunk(cut(name * 16, message, offset, length)) for offset in offsets]


def sealed(body, version=1):
    checksum = xxh3_64_intdigest(body).to_bytes(8, "little")
    return b"RLCH" + version.to_bytes(4, "little") + checksum + body


def place(size, offset):
    return b"i" * 16 + size.to_bytes(4, "little") + offset.to_bytes(4, "little")


def test_the_layout_is_the_specified_one():
    assert cut(b"i" * 16, b"abcdefg", 2, 3) == sealed(place(7, 2) + b"cde")


@given(st.lists(st.binary(max_size=40), max_size=5), st.integers(0, 60), st.randoms())
def test_interleaved_messages_come_out_whole_under_any_budget(messages, budget, random):
    queues = [pieces(bytes([n]), m, random.randint(1, 9)) for n, m in enumerate(messages)]
    assembler, got = Assembler(budget), {}
    while any(queues):
        chunk = random.choice([queue for queue in queues if queue]).pop(0)
        if message := assembler.add(chunk, chunk):
            while message.shed:
                message.restore(message.pieces[message.shed - 1][0])
            got[chunk.id[0]] = bytes(message.join())
        assert assembler.held <= max(budget, 40)
    assert got == dict(enumerate(messages))
    assert (assembler.held, assembler.oldest) == (0, None)


@given(st.binary(min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 9), st.randoms())
def test_a_whole_attempt_gets_through_whatever_a_broken_one_left(message, one, other, random):
    broken = [chunk for chunk in pieces(b"m", message, one) if random.random() < 0.7]
    queues, assembler, got = [broken, pieces(b"m", message, other)], Assembler(100), set()
    while any(queues):
        if whole := assembler.add(random.choice([q for q in queues if q]).pop(0), None):
            got.add(bytes(whole.join()))
    assert got == {message}


def test_every_flipped_bit_and_every_cut_is_noticed():
    payload = cut(b"i" * 16, b"some data", 0, 5)
    for bit in range(8 * len(payload)):
        damaged = bytearray(payload)
        damaged[bit // 8] ^= 1 << bit % 8
        for bad in (damaged, payload[: bit // 8]):
            with pytest.raises(BadMessage):
                parse_chunk(bad)


@pytest.mark.parametrize(
    ("payload", "code"),
    [
        (sealed(place(1, 0) + b"x", version=2), "version"),
        (sealed(place(2**32 - 1, 0)), "too_large"),
        (sealed(place(3, 2) + b"xx"), "malformed"),
        (sealed(b"short"), "corrupt"),
    ],
)
def test_a_sealed_chunk_is_still_checked(payload, code):
    with pytest.raises(BadMessage) as caught:
        parse_chunk(payload)
    assert caught.value.code == code


def test_messages_that_never_finish_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_PIECES", 3)
    assembler = Assembler(100)
    for name in range(10):
        assembler.add(pieces(bytes([name]), b"ab", 1)[0], None)
    assert (assembler.held, assembler.oldest) == (3, b"\7" * 16)
