"""Random tables, saved in random styles and read in blocks of random sizes."""

import random
import re

import pytest

import gbpipes as gb
from gbpipes.datasets.readers import numbering, streams
from tests.datasets.files import rows_of, write

pytestmark = pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")

NAMES = ["ann", "Bo Li", "NA", "007", "null", "é", "漢字", "a,b", "c;d", 'say "hi"', "x|y", "it's", "1e", "a#b", "-"]
NOTES = ["", "ok", "two\nlines", '"', "a, b; c", "# not a comment", "x\n\n1,2,3"]
SEEDS = [range(150), pytest.param(range(150, 1000), marks=pytest.mark.slow)]


def styled(rng):
    """A file's text, its encoding, its edges, and whether they have weights."""
    delimiter = rng.choice([",", ";", "\t", " ", "|", "::"])
    named, weighted, header = (rng.random() < p for p in (0.4, 0.5, 0.7))
    header = header or named or weighted
    pool = [name for name in NAMES if delimiter != "::" or '"' not in name] if named else range(40)
    edges = [(rng.choice(pool), rng.choice(pool), rng.randrange(400) / 4) for _ in range(rng.choice([1, 2, 5, 60]))]
    if named:
        edges[0] = ("ann", *edges[0][1:])
    spelling = rng.choice(["{}", "{}", "{}.0", "{:.6e}"])
    decimal = "," if delimiter in ";\t" and rng.random() < 0.5 else "."
    columns = {"source": [e[0] for e in edges], "target": [e[1] for e in edges]}
    if not named:
        columns = {k: [spelling.format(i).replace(".", decimal) for i in ids] for k, ids in columns.items()}
    if weighted:
        columns["weight"] = [str(e[2]).replace(".", decimal) for e in edges]
    if header and delimiter not in (" ", "::") and rng.random() < 0.3:
        columns["note"] = [rng.choice(NOTES) for _ in edges]
    order = rng.sample(list(columns), len(columns)) if header else list(columns)
    rows = [order] * header + [[columns[name][i] for name in order] for i in range(len(edges))]
    if header and delimiter != " " and rng.random() < 0.3:
        rows = [[str(i - 1) if i else "", *row] for i, row in enumerate(rows)]

    quoting, padding = rng.choice([0, 0, 0.3, 1]), rng.choice([0, 0, 0.4])

    def cell(text):
        if delimiter != "::" and (rng.random() < quoting or re.search(f'["\n#{re.escape(delimiter)}]', text)):
            text = '"' + text.replace('"', '""') + '"'
        return " " * (rng.random() < padding) + text + " " * (rng.random() < padding)

    lines = [rng.choice(["My graph", "Edges of 2024"])] if header and rng.random() < 0.3 else []
    noise = rng.choice([0, 0, 0.2])
    for row in rows:
        while rng.random() < noise:
            lines.append(rng.choice(["", "  ", '# a "remark, too', "% 1 2", delimiter * (len(row) - 1)]))
        lines.append(delimiter.join(map(cell, row)))
    end = rng.choice(["\n", "\n", "\r\n", "\r"])
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
    return end.join(lines) + rng.choice([end, ""]), encoding, [e[: 2 + weighted] for e in edges], weighted


@pytest.fixture
def shrink(monkeypatch):
    def to(rng):
        monkeypatch.setattr(streams, "BLOCK_BYTES", rng.choice([31, 257, 1 << 20, 1 << 20]))
        monkeypatch.setattr(numbering, "_FEWEST_PENDING", rng.choice([3, 1 << 20]))

    return to


@pytest.mark.parametrize("seeds", SEEDS)
def test_every_style_gives_the_same_edges(tmp_path, shrink, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        text, encoding, expected, weighted = styled(rng)
        shrink(rng)
        try:
            found = rows_of(gb.read_edges(write(tmp_path, text.encode(encoding))), *["weight"] * weighted)
        except ValueError as error:
            found = error
        assert found == expected, (seed, text)


@pytest.mark.parametrize("seeds", SEEDS)
def test_damage_gives_a_graph_or_a_message_about_the_file(tmp_path, shrink, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        text, encoding, *_ = styled(rng)
        data = bytearray(text.encode(encoding))
        for _ in range(rng.choice([1, 1, 3, 20])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([b"", *(bytes([b]) for b in b'",;\t \n\r#e.-9{\xff')])
        shrink(rng)
        path = write(tmp_path, bytes(data))
        for read in (gb.read_edges, gb.read_nodes):
            try:
                read(path)
            except ValueError as error:
                assert re.search("edges.csv|mostly empty", str(error)), (seed, bytes(data))


def test_one_damaged_line_is_named_wherever_it_is(tmp_path, shrink):
    for seed in range(40):
        rng = random.Random(seed)
        delimiter = rng.choice([",", " ", "\t", "::"])
        lines = [f"{rng.randrange(9)}{delimiter}{rng.randrange(9)}" if i % 50 < 49 else "" for i in range(400)]
        at = rng.randrange(20, 400)
        lines[at] = delimiter.join(rng.choice([["7"], ["7", "8", "9"], ["7", "8x"], ["-7", "8"], ["7", "8.5"]]))
        shrink(rng)
        with pytest.raises(ValueError, match=f"line {at + 1}[,:]"):
            gb.read_edges(write(tmp_path, rng.choice(["\n", "\r\n"]).join(lines)))
