"""Text as people save it reads like clean text, or is refused with the line and the cause."""

import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest

import gbpipes as gb
from gbpipes.datasets.readers import streams
from tests.datasets.files import rows_of, write

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")

EDGES = [(5, 1), (12, 1000), (1000, 3), (3, 0)]
BODY = "5,1\n12,1000\n1000,3\n3,0\n"
CLEAN = "source,target\n" + BODY


def zipped(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(name, CLEAN)
    return buffer.getvalue()


SAME = {
    "clean": CLEAN,
    "no header": BODY,
    "unknown header": "Mentor,Pupil\n" + BODY,
    "header of numbered names": "id_1,id_2\n" + BODY,
    "target first": "Target,Source\n1,5\n1000,12\n3,1000\n0,3\n",
    "to and from": "to_user;from_user\n1;5\n1000;12\n3;1000\n0;3\n",
    "target first in a comment": "# ToNodeId\tFromNodeId\n1\t5\n1000\t12\n3\t1000\n0\t3\n",
    "header behind a mark": "#dst,src\n1,5\n1000,12\n3,1000\n0,3\n",
    "ends among other columns": "note,dst,src\nx,1,5\ny,1000,12\nz,3,1000\nw,0,3\n",
    "pandas index": ",a,b\n0,5,1\n1,12,1000\n2,1000,3\n3,3,0\n",
    "pandas index, no names": ",0,1\n0,5,1\n1,12,1000\n2,1000,3\n3,3,0\n",
    "pandas index, saved twice": "Unnamed: 0,user,friend\n7,5,1\n9,12,1000\n2,1000,3\n3,3,0\n",
    "column of edge IDs": "id,user,friend\n1,5,1\n2,12,1000\n3,1000,3\n4,3,0\n",
    "R row names": '"V1" "V2"\n"1" 5 1\n"2" 12 1e+03\n"3" 1000 3\n"4" 3 0\n',
    "comments": '# a, "b\n% c\n// d\n5,1\n#7,7\n12,1000 # remark\n#note\n1000,3\n3,0\n',
    "many comments": "# text\n" * 1000 + BODY,
    "title": "Who follows whom\n\n" + CLEAN,
    "title from a spreadsheet": "Report,\n,\nMentor,Pupil\n" + BODY,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": '\n\nsource,target\n\n5,1\n  \n12,1000\n,\n"",""\n1000,3\n3,0\n\n',
    "joined files": "source,target\n5,1\n12,1000\n\ufeffsource,target\n1000,3\n3,0\n",
    "no last line end": CLEAN[:-1],
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CRLF": CLEAN.replace("\n", "\r\r\n"),
    "BOM": BODY.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian, no BOM": BODY.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "tabs": CLEAN.replace(",", "\t"),
    "double colons": BODY.replace(",", "::"),
    "aligned": "   5 \t   1\n  12 1000  \n1000    3\n   3\t\t0\n",
    "padding": " source , target \n5, 1\n 12 ,1000\n1000,\t3\n3,0\xa0\n",
    "quotes": '"source","target"\n"5","1"\n"12", "1000"\n1000,"3"\n"3",0\n',
    "delimiter at the end": CLEAN.replace("\n", ",\n"),
    "Markdown": "| source | target |\n|---|---|\n| 5 | 1 |\n| 12 | 1000 |\n| 1000 | 3 |\n| 3 | 0 |\n",
    "floats": "5.0,1.0\n12.00,1e3\n1.000000000000000000e+03,+3\n3.,0.0\n",
    "decimal commas": "5,0;1,0\n12,0;1000,0\n1000,0;3,0\n3,0;0,0\n",
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped("edges.csv", "__MACOSX/._edges.csv"),
}


@pytest.mark.parametrize("contents", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, contents):
    edges = gb.read_edges(write(tmp_path, contents))
    assert rows_of(edges) == EDGES
    assert edges.node_names is None


NAMED = {
    "NA and 007": ("NA,007\n007,7\n7,null\n", [("NA", "007"), ("007", "7"), ("7", "null")]),
    "padded numbers": ("src,dst\n001,002\n002,2\n", [("001", "002"), ("002", "2")]),
    "hexadecimal": ("0x1F,31\n31,0x1F\n", [("0x1F", "31"), ("31", "0x1F")]),
    "beyond int64": (f"{2**63},1\n", [(str(2**63), "1")]),
    "spaces": ("Team 1,Team 2\nTeam 2,Team 3\n", [("Team 1", "Team 2"), ("Team 2", "Team 3")]),
    "quoted": ('from,to\n"Lee, Ann", "Bo ""B"" Li"\n5" nail,x\n', [("Lee, Ann", 'Bo "B" Li'), ('5" nail', "x")]),
    "quoted among spaces": ('"Ann Lee" bo\nbo "Cy, Jr"\n', [("Ann Lee", "bo"), ("bo", "Cy, Jr")]),
    "single quotes": ("'a', 'b'\n'b', 'c'\n", [("a", "b"), ("b", "c")]),
    "hashtags": ("#a,#b\nann,#a\n# remark\n", [("#a", "#b"), ("ann", "#a")]),
    "scoped": ("std::a,std::b\nstd::b,std::c\n", [("std::a", "std::b"), ("std::b", "std::c")]),
    "familiar header": ("user,item\nann,hat\n", [("ann", "hat")]),
    "index before names": ("0,ann,bo\n1,bo,cy\n", [("ann", "bo"), ("bo", "cy")]),
    "words like a header": ("user,item\nitem,cart\n", [("user", "item"), ("item", "cart")]),
    "either form of accent": ("Zo\u00eb,a\na,Zoe\u0308\n", [("Zo\u00eb", "a"), ("a", "Zo\u00eb")]),
    "line break in another column": ('src,dst,note\na,b,"x\n\n# y,z"\nb,c,\n', [("a", "b"), ("b", "c")]),
}


@pytest.mark.parametrize(("contents", "expected"), NAMED.values(), ids=NAMED)
def test_names_stay_as_written(tmp_path, contents, expected):
    edges = gb.read_edges(write(tmp_path, contents))
    assert rows_of(edges) == expected
    assert edges.node_names == sorted({name for row in expected for name in row})


BROKEN = {
    "short row": (CLEAN + "\n7\n", "line 7: '7' has 1 field"),
    "long row": (CLEAN + "7,8,9\n", "line 6.*3 fields"),
    "short first row": ("7,8\n1,2,3\n4,5,6\n", "line 1.*2 fields"),
    "count above the rows": ("4\n" + BODY, "line 1.*skip_rows=1"),
    "empty cell": (CLEAN + "7,\n", "line 6, column 'target': an empty cell"),
    "empty first cell": (",7\n" + BODY, "line 1, column 0: an empty cell"),
    "word among integers": (CLEAN + "7,NA\n", "line 6.*'NA'.*relabel=True"),
    "spreadsheet error": (CLEAN + "#N/A,7\n", "line 6.*#N/A"),
    "fraction": (CLEAN + "7,0.5\n", "line 6.*'0.5'"),
    "thousands": ("a;b\n1.000;2\n2;3\n", "line 2.*'1.000'"),
    "rounded by a spreadsheet": (CLEAN + "1.23457E+14,1\n", "line 6.*rounded"),
    "negative": (CLEAN + "-1,2\n", "line 6.*negative.*relabel=True"),
    "sparse": ("1,900000000000\n", "900,000,000,000.*relabel=True"),
    "open quote": ('a,b\nb,"c\nc,d\n', "line 2 opens a quote"),
    "two stray quotes": ('a,b\n"b,c\nc,d",a\n', "line 2.*stray quote"),
    "comment or name": ("a,b\nb,c\n#c,d\n", "line 3.*comment='#'"),
    "index or sources": ("0,5,1\n1,7,2\n2,5,7\n", "line 1.*source=1, target=2"),
    "commas or spaces": ("a b 0,5\nb c 1,5\n", "delimiter=','"),
    "missing weight": ("a,b,weight\n1,2,3\n2,3,\n", "line 3, column 'weight'"),
    "thousands or decimals": ('a,b,weight\n1,2,"1,234"\n', "line 2.*decimal="),
    "two decimal signs": ("a;b;weight\n1;2;0,5\n2;3;0.5\n", "line 3.*decimal sign"),
    "day or month": ("a,b,date\n1,2,01/02/2024\n", "line 2.*day_first"),
    "no such day": ("a,b,date\n1,2,2023-02-29\n", "line 2.*calendar"),
    "short year": ("a,b,date\n1,2,13/02/24\n", "line 2.*full year"),
    "line after a quoted break": ('a,b,note\n1,2,"x\ny"\n3\n4,5,z\n', "line 4"),
    "one column": ("1\n2\n", "no column left"),
    "empty": ("", "is empty"),
    "zero bytes": (CLEAN + "\0\0\0", "line 6.*control byte"),
    "two encodings": ("é,a\n".encode() + "a,é\n".encode("cp1252"), "line 2 is not valid UTF-8"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "cut short"),
    "several in a zip": (zipped("a.csv", "b.csv"), "holds 2 files"),
    "workbook": (zipped("[Content_Types].xml", "xl/workbook.xml"), "as CSV"),
    "web page": ("<!DOCTYPE html>\n<html>", "web page"),
}


@pytest.mark.parametrize(("contents", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_or_ambiguous_file_is_refused(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message) as error:
        gb.read_edges(write(tmp_path, contents))
    assert "edges.csv" in str(error.value) or "mostly empty" in str(error.value)


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        ("a,b\nb,c\n#c,d\n", {"comment": "#"}, [("a", "b"), ("b", "c")]),
        ("a,b\nb,c\n#c,d\n", {"comment": ""}, [("a", "b"), ("b", "c"), ("#c", "d")]),
        ("0,5,1\n1,7,2\n", {"source": 1, "target": -1}, [(5, 1), (7, 2)]),
        ("x,y,z\n1,2,3\n", {"source": "Z", "target": "x"}, [(3, 1)]),
        ("0,1\n5,6\n", {"header": True}, [(5, 6)]),
        ("source,target\na,b\n", {"header": False}, [("source", "target"), ("a", "b")]),
        ("2 1\n0 1\n", {"skip_rows": 1}, [(0, 1)]),
        ("1<>2\n", {"delimiter": "<>"}, [(1, 2)]),
        ("Ян,Ия\nИя,Ян\n".encode("cp1251"), {"encoding": "cp1251"}, [("Ян", "Ия"), ("Ия", "Ян")]),
        ("007,7\n", {"relabel": False}, [(7, 7)]),
        ("-5,900000000000\n3.0,-5\n", {"relabel": True}, [(-5, 900000000000), (3, -5)]),
        (f"{2**63 - 1}.0,{2**53 + 1}\n", {"relabel": True}, [(2**63 - 1, 2**53 + 1)]),
    ],
)
def test_options_settle_what_the_file_does_not(tmp_path, contents, options, expected):
    assert rows_of(gb.read_edges(write(tmp_path, contents), **options)) == expected


@pytest.mark.parametrize(
    ("contents", "message", "expected"),
    [
        ("ann,bo\ncy,di\n", "read as an edge", [("ann", "bo"), ("cy", "di")]),
        ("My graph\n1,2\n", "Skipped 1 line", [(1, 2)]),
        ("Exported,today\n\n" + CLEAN, "Skipped 1 line", EDGES),
        ("5 1 0.5\n", "Not read: column 2", [(5, 1)]),
        ("5 1 {}\n1 2 {'a': 1, 'b': 2}\n", "Not read: column 2", [(5, 1), (1, 2)]),
        ("é,a\na,é\n".encode("cp1252"), "Windows-1252", [("é", "a"), ("a", "é")]),
        ("".join(f"{i},7,{i % 3}\n" for i in range(20)), "taken for an index", [(7, i % 3) for i in range(20)]),
        ("Mentor,Pupil\n" + "ann,bo\n" * 8, "taken for the header", [("ann", "bo")] * 8),
        ("source,target\n", "no edges", []),
        ("3 2\n0 1\n1 2\n", "numbers of nodes and edges", [(3, 2), (0, 1), (1, 2)]),
    ],
)
def test_a_guess_is_never_silent(tmp_path, contents, message, expected):
    with pytest.warns(gb.GBWarning, match=message):
        edges = gb.read_edges(write(tmp_path, contents))
    assert rows_of(edges) == expected
    assert any(message in note for note in edges.notes)


@pytest.mark.parametrize(
    "cells", [("0.5", "1234.25"), ("0,5", "1234,25"), ("5e-1", "1,234.25"), (",5", "1.234,25"), ("0,5", "1\xa0234,25")]
)
def test_weights_in_any_notation(tmp_path, cells):
    path = write(tmp_path, "src;dst;Weight\n0;1;{}\n1;2;{}\n".format(*cells))
    assert rows_of(gb.read_edges(path), "weight") == [(0, 1, 0.5), (1, 2, 1234.25)]


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        *[(date, 0) for date in ("2024-01-31", "31/01/2024", "1/31/2024", "31.1.2024", "2024/01/31", "31 Jan 2024")],
        ("January 31, 2024 12:05 AM", 300),
        ("2024-01-31T13:00:01Z", 46801),
        ("2024-01-31 02:00:00+02:00", 0),
        ("Wed, 31 Jan 2024 01:00:00 -0130", 9000),
        ("1/31/2024 1:00 PM", 46800),
        ("1706659200", 0),
        ("1.7066592e9", 0),
    ],
)
def test_times_as_numbers_or_dates(tmp_path, cell, seconds):
    edges = gb.read_edges(write(tmp_path, f"src\tdst\ttime\n0\t1\t{cell}\n"))
    assert rows_of(edges, "timestamp") == [(0, 1, 1706659200 + seconds)]
    assert not edges.graph.edge_attributes["timestamp"].is_floating_point()


def test_fractions_of_a_second_are_kept(tmp_path):
    path = write(tmp_path, "src,dst,time\n0,1,1970-01-01 00:00:01.25\n")
    with pytest.warns(gb.GBWarning, match="time_unit"):
        assert rows_of(gb.read_edges(path), "timestamp") == [(0, 1, 1.25)]
    assert rows_of(gb.read_edges(path, time_unit="ms"), "timestamp") == [(0, 1, 1250)]
    path = write(tmp_path, "src,dst,time\n0,1,02/01/1970\n")
    assert rows_of(gb.read_edges(path, day_first=True), "timestamp") == [(0, 1, 86400)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": "who"}, KeyError, "no such column.*'source', 'target'"),
        ({"weight": 2}, ValueError, "columns 0, 1"),
        ({"source": 0, "target": 0}, ValueError, "two columns"),
        ({"sep": ","}, TypeError, "no option 'sep'"),
        ({"header": 0}, TypeError, "True or False"),
        ({"num_nodes": 1000}, ValueError, "have the ID 1,000"),
        ({"encoding": "klingon"}, ValueError, "encoding"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        gb.read_edges(write(tmp_path, CLEAN), **options)


@pytest.mark.parametrize("arrow", ["->", "-->", "=>", "→"])
def test_an_arrow_between_the_ends_is_no_node(tmp_path, arrow):
    assert rows_of(gb.read_edges(write(tmp_path, BODY.replace(",", f" {arrow} ")))) == EDGES


@pytest.mark.parametrize("contents", ["(5, 1)\n(1, 3)\n", "[5,1,0.5],\n[1,3,2],\n", "('a', 'b')\n('b', 'c')\n"])
def test_printed_tuples_are_not_read_as_names(tmp_path, contents):
    with pytest.raises(ValueError, match="line 1.*in brackets"):
        gb.read_edges(write(tmp_path, contents))


def test_names_may_have_brackets_of_their_own(tmp_path):
    path = write(tmp_path, "src,dst\n(a) b,c (d)\n")
    assert rows_of(gb.read_edges(path)) == [("(a) b", "c (d)")]


def test_users_and_movies_do_not_silently_share_numbers(tmp_path):
    path = write(tmp_path, "userId,movieId\n1,1\n1,3\n")
    with pytest.warns(gb.GBWarning, match="'userId' and 'movieId'.*two kinds of node"):
        gb.read_edges(path)
    assert gb.read_edges({"user:rates:movie": path}).graph.num_nodes == {"user": 2, "movie": 4}
    assert gb.read_edges(write(tmp_path, "user_1,user_2\n1,1\n1,3\n")).graph.num_nodes == 4


def test_a_unit_of_time_needs_times(tmp_path):
    with pytest.raises(ValueError, match="no column of times"):
        gb.read_edges(write(tmp_path, "src,dst,sent\n0,1,1.5\n"), time_unit="ms")


@pytest.mark.parametrize("sizes", ["3 5", "3 3 5"])
@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
def test_a_line_of_sizes_is_not_taken_for_an_edge(tmp_path, monkeypatch, sizes, block_bytes):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    pairs, weight = [(1, 2), (2, 3), (3, 1), (1, 3), (2, 1)], " 0.5" * (sizes == "3 3 5")
    path = write(tmp_path, f"# a graph\n{sizes}\n" + "".join(f"{s} {d}{weight}\n" for s, d in pairs))
    options = {"weight": 2} if weight else {}
    with pytest.raises(ValueError, match="line 2.*numbers of nodes and edges.*skip_rows=2"):
        gb.read_edges(path, **options)
    assert rows_of(gb.read_edges(path, skip_rows=2, **options)) == pairs
    assert rows_of(gb.read_edges(path, header=False, **options))[1:] == pairs


@pytest.mark.parametrize("contents", ["3 2\n1 2\n2 4\n", "3 2\n1 2\n", "src dst\n3 2\n1 2\n2 3\n"])
def test_a_first_edge_that_cannot_be_the_sizes_passes_in_silence(tmp_path, contents):
    assert rows_of(gb.read_edges(write(tmp_path, contents)))[0] == (3, 2)


def test_no_column_or_unit_that_was_asked_for_is_dropped(tmp_path):
    path = write(tmp_path, "src,dst,stars,weight,timestamp\n0,1,5,80,1.5\n")
    with pytest.raises(ValueError, match="'stars' and 'weight'.*both be"):
        gb.read_edges(path, weight="stars", attributes=["weight"])
    assert rows_of(gb.read_edges(path, attributes=["timestamp"], time_unit="ms"), "timestamp") == [(0, 1, 1500)]
    with pytest.raises(ValueError, match="no column of times"):
        gb.read_edges([{"path": path, "time": False, "time_unit": "ms"}])
    with pytest.raises(ValueError, match="one name for two"):
        gb.read_edges(write(tmp_path, "src,dst,a,a\n0,1,7,8\n"), attributes=[2, 3])
