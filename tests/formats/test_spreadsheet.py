import pytest

from collector.errors import UsageError
from collector.formats import spreadsheet
from collector.formats.spreadsheet import Sheet, read_table_text

PLAIN = "video,time,note\na.mp4,2.5,café\nb.mp4,1.234,\n"
SAVED_AS = {
    "plain": PLAIN.encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    **{name: PLAIN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "windows-1252": PLAIN.encode("cp1252"),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "spaces": PLAIN.replace(",", " , ").encode(),
    "decimal commas": "video;time;note\na.mp4;2,5;café\nb.mp4;1,234;\n".encode(),
    "quoted commas": 'video,time,note\na.mp4,"2,5",café\nb.mp4,"1,234",\n'.encode(),
    "header case": PLAIN.replace("video,time", " Video ,TIME").encode(),
    "title": f'sep=,\nRun 5"; video, by time\n,,\n{PLAIN}'.encode(),
    "blank rows": PLAIN.replace("\n", "\n\n  \n,,\n").encode(),
    "trailing separator": PLAIN.replace("\n", ",\n").encode(),
    "short row": PLAIN.removesuffix(",\n").encode(),
    "unnamed index": ",video,time,note\n0,a.mp4,2.5,café\n1,b.mp4,1.234,\n".encode(),
    "code fence": f"```csv\n{PLAIN}```\n".encode(),
}


@pytest.fixture
def sheet(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Sheet(path, read_table_text(path), required=["video", "Time"])

    return save


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_reads_alike(sheet, form):
    table = sheet(SAVED_AS[form])
    assert table.columns == ["video", "time", "note"]
    assert [(row["video"], row.number("time"), row["note"]) for row in table] == [
        ("a.mp4", 2.5, "café"),
        ("b.mp4", 1.234, ""),
    ]


def test_rows_are_numbered_as_a_spreadsheet_shows_them(sheet):
    rows = list(sheet('Title\n\nvideo,time\n"two\nlines",1\n\nb,2\n'))
    assert [(row.position, row["video"]) for row in rows] == [(4, "two\nlines"), (6, "b")]
    assert rows[1].place.endswith("table.csv, row 6")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,5E+2", 150),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("1\xa0234,5", 1234.5),
        ("1.234.567", 1234567),
        ("1,234", 1.234),
        ("0.125", 0.125),
        ("−２.５", -2.5),
        ("1_0", None),
        ("1.2.3", None),
        ("#DIV/0!", None),
        ("", None),
    ],
)
def test_numbers(sheet, text, value):
    assert [row.number("time") for row in sheet(f"video;time\na;{text}\n")] == [value]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('video,time\na,"1,234"\n', "row 2: '1,234' in column 'time' is ambiguous"),
        ("video;time\na;1.234\nb;2,5\n", "row 2: '1.234' in column 'time' is ambiguous"),
        ("video,time\na,2,5\n", "row 2 has 3 cells under 2 columns"),
        ('video,time\na,1\n"b,2\nc,3\n', "row 3: a quote"),
        ("video,time,Time\n", "two columns named 'time'"),
        ("Title\nvideo;when\na;1\n", r"no column 'time'; it has \['video', 'when'\]"),
        (b"video,time\n\x81,1\n", "table.csv is not text"),
        (PLAIN.encode("utf-16")[:-1], "table.csv is not text"),
        (b"PK\3\4...", "workbook"),
        ("\n", "is empty"),
    ],
)
def test_what_is_unclear_is_named(sheet, content, message):
    with pytest.raises(UsageError, match=message):
        [row.number("time") for row in sheet(content)]


def test_cells_may_be_long_up_to_the_limit(sheet, monkeypatch):
    table = sheet(f"video,time\n{'x' * 1_000_000},1\n")
    assert [len(row["video"]) for row in table] == [1_000_000]
    monkeypatch.setattr(spreadsheet, "MAX_LINE_CHARS", 1000)
    with pytest.raises(UsageError, match="line 2 is over 1,000 characters"):
        list(table)
