"""Reading records, in each form in which people and programs save them."""

import csv
import json
import random

import pytest
from client_rig import PNG

from seatgate.client.judge import json_rows
from seatgate.client.judge.records import RecordReader, Selection
from seatgate.errors import SetupError

CLEAN = [("007", '{"text":"a, b; \\"c\\"\\nd","n":"3.10"}'), ("b", '{"text":"é","n":""}')]
TABLE = 'id,text,n\n007,"a, b; ""c""\nd",3.10\nb,é,\n'


@pytest.fixture
def read(tmp_path):
    """Each record's id and state."""

    def run(name, content, **selection):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        records = RecordReader(path, Selection(**selection))
        return [(record.id, record.content.state.decode()) for record in records]

    return run


def with_separator(separator):
    return TABLE.replace(", ", "\0").replace(",", separator).replace("\0", ", ")


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.rstrip(),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        with_separator(";"),
        with_separator("\t"),
        with_separator("|"),
        with_separator(", "),
        "sep=;\n" + with_separator(";"),
        TABLE.replace("id,text,n", " ID ,text ,n"),
        "Tickets, March 2031\n" + TABLE,
        "Tickets,,\nExported:,today,\n,,\n" + TABLE,
        "\n\n" + TABLE.replace("\nb", "\n\n,,\n \nb") + ",,\n\n",
        TABLE.replace("\nb", "\nid,text,n\nb"),
        'id,text,n,,\n007,"a, b; ""c""\nd",3.10,,\nb,é,,,\n',
        ',id,text,n\n0,007,"a, b; ""c""\nd",3.10\n1,b,é,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, saved):
    assert read("records.CSV", saved) == CLEAN


@pytest.mark.parametrize("above", ["", "Reviews;\n", "Reviews\n\n", "Reviews, May;\n;\n"])
def test_without_an_id_column_rows_are_numbered_from_the_header(read, above):
    assert read("a.csv", above + "text;price\ngood;1,50\n\nbad;2,00\n") == [
        ("1", '{"text":"good","price":"1,50"}'),
        ("2", '{"text":"bad","price":"2,00"}'),
    ]


@pytest.mark.parametrize("saved", ['text\n"a, b"\nc; d\n', ',text\n0,"a, b"\n1,c; d\n'])
def test_a_single_column_is_not_split(read, saved):
    assert read("a.csv", saved) == [("1", '{"text":"a, b"}'), ("2", '{"text":"c; d"}')]


def test_whatever_a_csv_writer_writes_is_read_back(tmp_path):
    chance = random.Random(13)
    pieces = [",", ";", "\t", "|", '"', "\n", " ", "id", "word", "é"]
    for _ in range(300):
        header = ["id"] * chance.randrange(2) + ["first", "second"]
        rows = [
            [f"x{''.join(chance.choices(pieces, k=chance.randrange(6)))}y" for _ in header]
            for _ in range(chance.randint(1, 4))
        ]
        separator = chance.choice(",;\t|")
        if separator == "\t":  # a cell of several lines with tabs can look like several rows
            rows = [[cell.replace("\t", " ") for cell in row] for row in rows]
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([header, *rows])
        records = RecordReader(tmp_path / "a.csv", Selection())
        states = [list(json.loads(record.content.state).values()) for record in records]
        assert states == [row[-2:] for row in rows]


def test_a_long_cell_is_whole(read):
    assert read("a.csv", f"id,text\n1,{'x' * 200_000}\n") == [
        ("1", f'{{"text":"{"x" * 200_000}"}}')
    ]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "id,text\n", "holds no record"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 cells, and the header in line 1 has 2"),
        ("a.csv", "id,text,n\n1,a,1\n2,broken\nline,3\n", "line 3 has 2 cells"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3 has a stray or unclosed quote"),
        ("a.csv", "id,text,text\n1,a,b\n", "names the column 'text' twice"),
        ("a.csv", "id,text,\n1,a,b\n", "line 2 has text in column 3"),
        ("a.csv", "id,ID\n1,2\n", "has both 'id' and 'ID'"),
        ("a.csv", "id,text\n1,a\n,b\n", "line 3 has no text or number as its id"),
        ("a.csv", "name;price, net\ntea;1,50\n", "separator could be ',' or ';'"),
        ("a.csv", "Title\ntext,n\na,1\n", "header could be line 1 or line 2"),
        ("a.csv", "Title\n\ntext\na\nb\n", "header could be line 1 or line 3"),
        ("a.tsv", "# A\n# B\nx\ty\n1\t2\n", "header could be line 1 or line 3"),
        ("a.csv", ",language,text\n0,id,halo\n", "header could be line 1 or line 2"),
        ("a.csv", "word\nego\nid\nsuperego\n", "header could be line 1 or line 3"),
        ("a.csv", "language,text\nen,hello\nid,halo\n", "header could be line 1 or line 3"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", "one\ntwo\n", "not a table"),
        ("a.xlsx", "PK", "not a kind of file"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "nests too deeply"),
        ("a.jsonl", '{"id": 1, "a": 1}\n{"a": 2}\n', "line 2, only one has an id"),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]\n', "may be one record or hold many"),
        ("a.json", '{"data": [{"a": 1}]}', "may be one record or hold many"),
        ("a.json", '{\n "data": [{"a": 1}]\n}', "line 1 is not valid JSON"),
        ("a.json", '[{"a": 1} {"a": 2}]', "item 1 of the array"),
        ("a.json", '[{"a": 1}, {"a": 2}', "item 2 of the array"),
        ("a.json", "[1]\n[2]\n", "more follows the end of its array"),
        ("a.json", " [ ]\n", "holds no record"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_doubtful_file_is_refused_with_the_cause(read, name, saved, cause):
    with pytest.raises(SetupError) as raised:
        read(name, saved)
    assert name in raised.value.cause and cause in raised.value.cause
    assert raised.value.remedy


FIRST = '{"Id": 1.50, "price": 3.10, "n": [9007199254740993.00, -0, 1E5], "t": "\\u00e9\\ud83d"}'
SECOND = '{"id": "b", "ok": true}'


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", f"{FIRST}\n{SECOND}"),
        ("a.ndjson", f"\ufeff{FIRST}\r\n\r\n\ufeff{SECOND}\r\n"),
        ("a.json", f"{FIRST}\n{SECOND}\n"),
        ("a.json", f"\ufeff\r\n[\r\n  {FIRST} ,\r\n  {SECOND}\r\n]\r\n"),
    ],
)
def test_json_keeps_its_numbers_as_written(read, name, saved):
    assert read(name, saved) == [
        ("1.50", '{"price":3.10,"n":[9007199254740993.00,-0,1E5],"t":"é\\ud83d"}'),
        ("b", '{"ok":true}'),
    ]


@pytest.mark.parametrize("chunk", range(1, 12))
def test_an_array_is_read_whole_wherever_a_chunk_ends(read, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", chunk)
    items = ["12345.50", '"a],b"', '[{"role":"user"},1]', "0", "false"]
    assert [state for _, state in read("a.json", f"[{' , '.join(items)} ]")] == items


def test_flags_choose_the_columns(tmp_path):
    (tmp_path / "a.csv").write_text("Key,id,Text,Note,Label\nk,1,t,n,yes\n")
    reader = RecordReader(tmp_path / "a.csv", Selection(id="key", keep=["label"]))
    (record,) = reader
    assert (record.id, record.kept) == ("k", ["yes"])
    assert reader.description()[2:] == [
        "  id: the column Key",
        "  the model reads: id, Text, Note",
        "  copied to the table: label",
    ]
    (record,) = RecordReader(tmp_path / "a.csv", Selection(state=["text"], keep=["Text"]))
    assert (record.content.state, record.kept) == (b'{"Text":"t"}', ["t"])
    with pytest.raises(SetupError, match=r"'lable'.*Key, id, Text, Note, Label"):
        list(RecordReader(tmp_path / "a.csv", Selection(keep=["lable"])))


def test_a_label_cannot_slip_through_in_another_letter_case(read):
    with pytest.raises(SetupError, match="has both 'Label' and 'LABEL'"):
        read("a.csv", "text,Label,LABEL\nt,1,2\n", keep=["label"])


def test_a_folder_gives_a_record_for_each_file(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "b.txt": "\ufeffone\r\ntwo\r\n".encode(),
        "sub/chat.json": b'{"id": 1, "turns": [3.10]}',
        "sub/shot.PNG": PNG,
        "c.pdf": b"%PDF\xff",
        "empty.md": b"\n",
        "fake.png": b"text",
        ".DS_Store": b"\0",
        "Thumbs.db": b"\0",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    found = {
        record.id: record.problem.reason if record.problem else record.content
        for record in RecordReader(tmp_path, Selection())
    }
    assert list(found.items()) == [
        ("b.txt", (b'"one\\ntwo"', [])),
        ("c.pdf", "unreadable"),
        ("empty.md", "empty"),
        ("fake.png", "unreadable"),
        ("loop", "unreadable"),
        ("sub/chat.json", (b'{"id":1,"turns":[3.10]}', [])),
        ("sub/shot.PNG", (b'""', [tmp_path / "sub/shot.PNG"])),
    ]


@pytest.mark.parametrize(
    ("name", "saved", "said"),
    [
        ("a.csv", "text,\nrefund please,\nsite down,check\nthanks,\nbye,\n", "line 1 or line 3"),
        ("a.csv", "1,please refund me\n2,the site is down\n", "add a header row"),
        ("a.tsv", 'id\ttext\n1\t"start\n2\tmiddle\n3\tend"\n', "may join 3 lines"),
    ],
)
def test_a_table_whose_records_could_be_lost_is_refused(read, name, saved, said):
    with pytest.raises(SetupError, match=said):
        read(name, saved)


def test_a_pdf_is_no_text_and_a_windows_path_finds_its_image(tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "a.pdf").write_text("%PDF-1.4\n1 0 obj")
    (folder / "b.png").write_bytes(PNG)
    assert [bool(record.problem) for record in RecordReader(folder, Selection())] == [True, False]
    (table := tmp_path / "a.csv").write_text("id,picture\n1,files\\b.png\n")
    (record,) = RecordReader(table, Selection(images=["picture"]))
    assert record.content.images == [folder / "b.png"]
