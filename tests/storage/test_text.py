import random

import pytest

from collector.errors import CollectorError
from collector.storage.text import decode_text

WESTERN = ["café", "Größe", "señor", "ação", "€", "5°", "±", "µs", "½", "“q”", "…", "™", "Été", "a"]
WORLD = [
    *WESTERN,
    "日本語",
    "한국어",
    "Привет",
    "مرحبا",
    "ไทย",
    "🎮",
    "→",
    "Łódź",
    "e\u0301",
    "\u200b",
]
FORMS = ["video,time,note\n{},1.5,{}\n", '{{"video": "{}", "note": "{}"}}\n', 'token = "{}{}"\n']


def files(words):
    rng = random.Random(0)
    return [rng.choice(FORMS).format(*rng.choices(words, k=2)) for _ in range(200)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_valid_utf8_is_never_misread_however_short_or_odd(encoding):
    rng = random.Random(0)
    planes = [(1, 0x80), (0x80, 0x250), (0x250, 0xD800), (0x10000, 0x110000)]
    odd = [
        "".join(chr(rng.randrange(*rng.choice(planes))) for _ in range(rng.randrange(12)))
        for _ in range(2000)
    ]
    for text in [*odd, *WORLD, *files(WORLD), "# coding: cp1252\né", "name,\0é"]:
        assert decode_text(text.encode(encoding), "file") == text


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-16", WORLD),
        ("utf-32", WORLD),
        ("utf-16-le", WESTERN),
        ("utf-16-be", WESTERN),
        ("cp1252", WESTERN),
    ],
)
def test_other_encodings_are_read(encoding, words):
    for text in files(words):
        assert decode_text(text.encode(encoding), "file") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_last_line_of_a_large_file_counts(encoding):
    text = "a.mp4,1.5,plain\n" * 700_000 + "b.mp4,2.5,café\n"
    decoded = decode_text(text.encode(encoding), "file")
    assert (len(decoded), decoded[-5:]) == (len(text), "café\n")


@pytest.mark.parametrize("data", [bytes(range(255, -1, -1)), "cut short".encode("utf-16")[:-1]])
def test_what_is_not_text_is_refused_by_name(data):
    with pytest.raises(CollectorError, match=r"notes\.csv is not text"):
        decode_text(data, "notes.csv")
