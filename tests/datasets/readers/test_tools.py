"""Files as other tools write them, and what those files say about themselves."""

import gzip
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbpipes as gb
from gbpipes.datasets.readers import sniffing, streams
from tests.datasets.files import parts_of, rows_of, write
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")

PATH = [(0, 1), (1, 2)]
RING = "".join(",".join(str(int((j - i) % 5 == 1)) for j in range(5)) + "\n" for i in range(5))
RING_EDGES = [(i, (i + 1) % 5) for i in range(5)]
LISTS = [(0, 7), (0, 8), (0, 9), (1, 6), (1, 8), (2, 9)]
TRIPLES = [(f"thing{i}", ("part_of", "rdf:type")[i % 2], f"thing{(i * 7 + 1) % 20}") for i in range(20)]

READ = {
    "header in a comment": ("# A graph\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n", {"header": True}, PATH),
    "unfamiliar one": ("# Mentor Pupil\n0 1\n1 2\n", {"header": True}, PATH),
    "without a space": ("#Mentor,Pupil\nann,bo\ncy,di\n", {"header": True}, [("ann", "bo"), ("cy", "di")]),
    "with a percent sign": ("%dst src\n1 0\n2 1\n", {"header": True}, PATH),
    "with a lead-in": ("# Columns: dst src\n1 0\n2 1\n", {}, PATH),
    "above names": ("# to,from\nbo,ann\ndi,cy\n", {"header": True}, [("ann", "bo"), ("cy", "di")]),
    "above a real header": ("# my graph\nMentor Pupil\n0 1\n1 2\n", {"header": True}, PATH),
    "year in the header": ("dst,src,2020\n1,0,5\n2,1,6\n", {}, PATH),
    "both directions listed": ("# Undirected graph\n0 1\n1 0\n", {}, [(0, 1), (1, 0)]),
    "directed": ("# Directed graph, not undirected\n# Nodes: 3 Edges: 2\n0 1\n1 2\n", {}, PATH),
    "Gephi, directed": ("Source,Target,Type\n0,1,Directed\n1,2,Directed\n", {}, PATH),
    "signed KONECT": ("% asym signed\n1 2 -1\n", {"relabel": True}, [(1, 2)]),
    "one kind in two roles": ("user_id,friend_id\n0,1\n1,2\n", {}, PATH),
    "one kind twice": ("Person.id,Person.id.1\n0,1\n1,2\n", {}, PATH),
    "Neo4j": (":END_ID(B),role,:START_ID(A),:TYPE\nm,Lead,p,IN\n", {}, [("p", "m")]),
    "named triples": ("subject\tpredicate\tobject\na\tr\tb\n", {}, [("a", "b")]),
    "NetworkX": ("a b {}\nc d {}\n", {}, [("a", "b"), ("c", "d")]),
    "lists": ("0 7 8 9\n1 6 8\n2 9\n3\n", {}, LISTS),
    "lists with commas": ("0,7,8,9\n1,6,8\n2,9\n", {}, LISTS),
    "symmetric lists": ("0 1 2\n1 0\n2 0\n", {}, [(0, 1), (0, 2), (1, 0), (2, 0)]),
    "lists after colons": ("0: 7, 8, 9\n1: 6, 8\n2: 9\n3:\n", {}, LISTS),
    "lists after tabs": ("0\t7,8,9\n1\t6,8\n2\t9\n", {}, LISTS),
    "lists in brackets": ('node,neighbors\n0,"[7, 8, 9]"\n1,"[6, 8]"\n2,[9]\n', {}, LISTS),
    "lists of names": ("a b c d\nb c d\nc d\n", {}, [(s, t) for s in "abc" for t in "bcd" if s < t]),
    "write_adjlist": ("#-c\n# GMT Mon Jan  1 00:00:00 2024\n# \n0 1\n1 2\n2\n", {}, PATH),
    "even lists": ("0 1 2\n1 2 0\n", {"layout": "lists"}, [(0, 1), (0, 2), (1, 2), (1, 0)]),
    "matrix": (RING, {"layout": "matrix"}, RING_EDGES),
    "one percent sign": ("%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n2 3\n", {}, PATH),
    "quotes within a name": ('from\tto\n"Al" Li\tbo\n', {}, [('"Al" Li', "bo")]),
    "padding after quotes": ('from,to\n"Li, Al" ,\t"b,o"\n', {}, [("Li, Al", "b,o")]),
    "short UTF-8": ("ÉÀ\t°\n°\tÉÀ\n", {}, [("ÉÀ", "°"), ("°", "ÉÀ")]),
    "UTF-16 without a mark": ("😀 한국\n한국 😀\n".encode("utf-16-le"), {}, [("😀", "한국"), ("한국", "😀")]),
}


@pytest.mark.parametrize(("contents", "options", "expected"), READ.values(), ids=READ)
def test_it_is_read_without_a_warning(tmp_path, contents, options, expected):
    path = write(tmp_path, contents)
    edges = gb.read_edges(path, **options)
    assert rows_of(edges) == expected
    assert_same(parts_of(gb.convert_files(path, tmp_path / "out", **options).graph), parts_of(edges.graph))


FROM_ONE = "".join(f"{i},{i % 12 + 1}\n" for i in range(1, 13))
WARNED = {
    "SNAP, undirected": ("# Undirected graph: x\n0 1\n1 2\n", "undirected=True", {"undirected": True}),
    "Gephi": ("Source,Target,Type\n0,1,Directed\n1,2,Undirected\n", "1 row whose type", {"undirected": True}),
    "too few edges": ("# Nodes: 3 Edges: 3,000\n0 1\n1 2\n", "3,000 edges, but 2", {"skip_rows": 1}),
    "too few nodes": ("# Nodes: 9 Edges: 2\n0 1\n1 2\n", "9 nodes, but the graph has 3", {"num_nodes": 9}),
    "KONECT's count": ("% asym unweighted\n% 5 2 2\n0 1\n", "5 edges, but 1", {"skip_rows": 2}),
    "KONECT from 1": ("% asym unweighted\n1 2\n", "node 0", {"relabel": True}),
    "stated from 1": ("# Nodes: 3 Edges: 2\n1 2\n2 3\n", "node 0", {"relabel": False}),
    "evidently from 1": (FROM_ONE, "node 0", {"relabel": True}),
    "KONECT's removals": ("% asym dynamic\n0 1 1 5\n0 1 -1 6\n", "1 row with -1", {"weight": 2}),
    "twins": ("src,dst\nAnn Lee,bo\nbo,ann\xa0 lee\n", "differ only in case", {"relabel": True}),
    "short header": ("src,dst\n0,1,5,6\n1,2,5,6\n", "2 names for 4", {"skip_rows": 1, "source": 0, "target": 1}),
    "padded lists": ("0;7;8;9\n1;6;8;\n2;9;;\n", "as an adjacency list", {"layout": "lists"}),
    "titles, not lists": ("A small graph\nv1\na b\nc d\ne a\n", "Skipped", {"skip_rows": 2}),
    "matrix or edges": ("0 1 1\n1 0 1\n1 1 0\n", "could be an adjacency matrix", {"layout": "matrix"}),
}


@pytest.mark.parametrize(("contents", "message", "options"), WARNED.values(), ids=WARNED)
def test_a_warning_names_the_option_that_settles_it(tmp_path, contents, message, options):
    path = write(tmp_path, contents)
    with pytest.warns(gb.GBWarning) as caught:
        gb.read_edges(path)
    (said,) = [str(warning.message) for warning in caught if message in str(warning.message)]
    assert f"{next(iter(options))}=" in said
    gb.read_edges(path, **options)


@pytest.mark.parametrize(
    "header", ["user_id,book_id", "Person.id,Forum.id", "uid,bookid", "from_city,to_shop", ":START_ID(A),:END_ID(B)"]
)
@pytest.mark.parametrize("mark", ["", "# "])
def test_two_kinds_of_node_show_in_the_shape_of_the_header(tmp_path, mark, header):
    path = write(tmp_path, f"{mark}{header}\n0,1\n2,1\n")
    with pytest.warns(gb.GBWarning, match="two kinds of node"):
        gb.read_edges(path)
    assert gb.read_edges({"a:r:b": path}).graph.num_nodes == {"a": 3, "b": 2}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (RING, range(5)),
        (RING.replace(",", ".0 "), range(5)),
        ("0,1,2,3,4\n" + RING, range(5)),
        ("a,b,c,d,e\n" + RING, "abcde"),
        *[
            (",".join(["", *names]) + "\n" + "".join(f"{n},{row}\n" for n, row in zip(names, RING.split())), expected)
            for names, expected in (("abcde", "abcde"), ("01234", range(5)), ("02468", range(0, 9, 2)))
        ],
    ],
)
def test_a_dense_matrix_is_recognised(tmp_path, text, names):
    with pytest.warns(gb.GBWarning, match="read as an adjacency matrix"):
        edges = gb.read_edges(write(tmp_path, text))
    assert rows_of(edges, "weight") == [(names[i], names[j], 1) for i, j in RING_EDGES]


def test_a_matrix_that_is_longer_than_the_sample(tmp_path):
    dense = (np.random.default_rng(0).random((310, 310)) < 0.02) * 0.5
    dense[-1] = dense[:, -1] = 0
    np.fill_diagonal(dense, 0)
    np.savetxt(tmp_path / "m.txt", dense, "%g")
    np.save(tmp_path / "m.npy", dense)
    with pytest.warns(gb.GBWarning, match="read as an adjacency matrix"):
        found = [gb.read_edges(tmp_path / "m.txt"), gb.read_edges(tmp_path / "m.npy", layout="matrix")]
    for edges in found:
        assert edges.graph.num_nodes == 310 and rows_of(edges) == list(zip(*dense.nonzero()))
    with pytest.raises(ValueError, match="5 columns but not as many rows"):
        gb.read_edges(write(tmp_path, RING[10:]), layout="matrix")


@pytest.mark.parametrize("num_features", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"header": True}])
def test_jodie(tmp_path, num_features, options):
    rows = "".join(f"{i},{i % 2},{3 * i}.0,0{',0.5' * num_features}\n" for i in range(4))
    header = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"
    path = write(tmp_path, "Edits,2024-01-31,,,,,\n" * (num_features == 3) + header + rows)
    edges = gb.read_edges({"user:edits:item": path}, attributes=["comma_separated_list_of_features"], **options)
    assert sorted(edges.graph.edge_attributes["timestamp"].tolist()) == [0, 3, 6, 9]
    assert len(edges.graph.edge_attributes) == 2 + num_features


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_the_dicts_that_networkx_writes(tmp_path, delimiter):
    rows = [("0", "1", "{'size': 7, 'weight': np.float64(0.5)}"), ("1", "2", "{'size': 8}")]
    path = write(tmp_path, "".join(delimiter.join(row) + "\n" for row in rows))
    for options in ({}, {"weight": 2}, {"weight": "weight"}):
        edges = gb.read_edges(path, attributes=["size"], **options)
        assert rows_of(edges, "weight", "size") == [(0, 1, 0.5, 7), (1, 2, 1, 8)]


def test_neo4j_nodes(tmp_path):
    edges = gb.read_edges(write(tmp_path, ":START_ID,:END_ID,weight:float\na,b,2\n"))
    text = "born:int,personId:ID(P),x:IGNORE,v:float[],:LABEL\n1990,b,5,1;2,Actor\n1980,a,6,3;4,Director\n"
    nodes = gb.read_nodes(write(tmp_path, text, "n.csv"), edges)
    assert rows_of(edges, "weight") == [("a", "b", 2)]
    assert (nodes.features.tolist(), nodes.labels.tolist()) == ([[1980, 3, 4], [1990, 1, 2]], [1, 0])


def test_triples(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 128)
    path = write(tmp_path, "".join("\t".join(row) + "\n" for row in TRIPLES))
    with pytest.warns(gb.GBWarning, match="relation=1"):
        assert rows_of(gb.read_edges(path)) == [(head, tail) for head, _, tail in TRIPLES]
    edges = gb.read_edges(path, source=0, relation=1, target=2, undirected=True)
    ids = edges.node_names["entity"].ids
    expected = {
        f"entity:{name.replace(':', '%3A')}:entity": tuple(
            ids([row[end] for row in TRIPLES if row[1] == name]) for end in (0, 2)
        )
        for name in ("part_of", "rdf:type")
    }
    assert_same(parts_of(edges.graph), parts_of(gb.from_edges(expected, undirected=True)))
    nodes = write(tmp_path, "id,x\n" + "".join(f"thing{i},{i}\n" for i in range(20)), "n.csv")
    dataset = gb.convert_files(path, tmp_path / "out", relation=1, undirected=True, nodes=nodes)
    assert_same(parts_of(dataset.graph), parts_of(edges.graph))
    assert_same(dataset.feature.read("node", "entity", "feat"), gb.read_nodes(nodes, edges).features)


def test_many_relations_between_two_kinds_of_node(tmp_path):
    path = write(
        tmp_path, "head,relation,tail,weight\n" + "".join(f"{i % 7},{i % 300},{i % 5},{i}\n" for i in range(600))
    )
    graph = gb.read_edges({"a:any:b": path}, relation="relation").graph
    assert graph.num_edges == {f"a:{i}:b": 2 for i in range(300)}
    converted = gb.convert_files({"a:any:b": path}, tmp_path / "out", relation="relation")
    assert_same(parts_of(converted.graph), parts_of(graph))
    with pytest.raises(ValueError, match="no relations"):
        gb.read_edges(write(tmp_path, "head,relation,tail\n"), relation=1)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_folders_from_spark(tmp_path, form):
    def save(folder, name, columns):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "_SUCCESS").touch()
        if form == "parquet":
            pq.write_table(pa.table(columns), tmp_path / folder / f"{name}.parquet")
        else:
            lines = [columns, *zip(*columns.values())]
            write(tmp_path / folder, "".join(",".join(map(str, line)) + "\n" for line in lines), f"{name}.csv")
            write(tmp_path / folder, gzip.compress(b""), "part-9.csv.gz")

    save("e/src=0/date=1970-01-02", "part-0", {"dst": [1, 2]})
    save("e/src=0/date=1970-01-02", "part-1", {"dst": []})
    save("e/src=2/date=1970-01-03", "part-0", {"dst": [1]})
    save("n/label=a%20b", "part-0", {"id": [2, 0], "x": [20, 0]})
    save("n/label=c", "part-0", {"id": [1], "x": [10]})
    edges = gb.read_edges(tmp_path / "e")
    assert rows_of(edges, "timestamp") == [(0, 1, 86400), (0, 2, 86400), (2, 1, 172800)]
    nodes = gb.read_nodes(tmp_path / "n", edges)
    assert (nodes.features.tolist(), nodes.labels.tolist(), nodes.classes) == (
        [[0], [10], [20]],
        [0, 1, 0],
        ["a b", "c"],
    )
    dataset = gb.convert_files(tmp_path / "e", tmp_path / "out", nodes=tmp_path / "n")
    assert_same(dataset.feature.read("node", None, "feat"), nodes.features)


@pytest.mark.parametrize("form", ["graphml", "gexf", "gml", "pajek"])
@pytest.mark.parametrize("kind", ["Graph", "DiGraph"])
def test_files_that_networkx_parses(tmp_path, monkeypatch, form, kind):
    networkx = pytest.importorskip("networkx")
    graph = getattr(networkx, kind)([("bo b", "ann", {"weight": 2.0}), ("ann", "cy", {"weight": 0.5})])
    graph.add_node("di")
    networkx.set_node_attributes(graph, {"ann": "1", "bo b": "2", "cy": "3", "di": "4"}, "age")
    getattr(networkx, f"write_{form}")(graph, path := tmp_path / "g")
    edges = gb.read_edges(path)
    assert sorted(rows_of(edges, "weight")) == sorted(graph.to_directed().edges(data="weight"))
    assert edges.node_names == ["ann", "bo b", "cy", "di"]
    assert gb.read_nodes(path, edges, features=["age"]).features.tolist() == [[1], [2], [3], [4]]
    assert gb.convert_files(path, tmp_path / "out", undirected=True).graph.num_edges == 4
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(ImportError, match=f"(?i)is a {form} file.*'networkx' extra"):
        gb.read_edges(path)


def test_the_sections_of_a_pajek_file(tmp_path):
    pytest.importorskip("networkx")
    path = write(tmp_path, "% remark\n*Vertices 4\r*Arcs\r1 2\r*Edges\n2 3\n*Arcslist\n1 3 4\n")
    assert sorted(rows_of(gb.read_edges(path))) == [(1, 2), (1, 3), (1, 4), (2, 3), (3, 2)]
    with pytest.raises(ValueError, match="edges.csv cannot be read as Pajek: '1 9'"):
        gb.read_edges(write(tmp_path, "*Vertices 2\n*Arcs\n1 9\n"))


@pytest.mark.parametrize(
    "cell",
    [
        "{},{},3",
        "[{}, {}, 3]",
        "{} {} 3",
        "[{}. {}. 3.]",
        "{};{};3",
        "({},{},3)",
        "tensor([{}., {}., 3.])",
        "{}.0,{}.0,3",
    ],
)
@pytest.mark.parametrize("row", ["{}\t{}\t{}\n", '{},"{}",{}\n'])
def test_vectors_in_one_cell(tmp_path, cell, row):
    text = row.format("id", "v", "label") + "".join(row.format(i, cell.format(i, 2), i) for i in (1, 0))
    nodes = gb.read_nodes(write(tmp_path, text), gb.from_edges(([0], [1])))
    assert (nodes.features.tolist(), nodes.labels.tolist()) == ([[0, 2, 3], [1, 2, 3]], [0, 1])


def test_vectors_that_are_not_a_matrix(tmp_path):
    graph = gb.from_edges(([0], [1]))
    nodes = gb.read_nodes(write(tmp_path, "id,u,v\n0,[1, 2],[5]\n1,[3, 4],[6]\n"), graph)
    assert nodes.features.tolist() == [[1, 2, 5], [3, 4, 6]]
    path = write(tmp_path, "id\tv\n0\t0,1,3\n1\t2,1,0,3\n")
    assert gb.read_nodes(path, graph, features=["v"]).features.read().tolist() == [[1, 1, 0, 1], [1, 1, 1, 1]]
    for cells in (["[0.5 ... 1]"] * 2, ["[0.5 1]", "[0.5]"]):
        with pytest.warns(gb.GBWarning, match="column 'v', whose cells seem to be vectors"):
            gb.read_nodes(write(tmp_path, "id,x,v\n0,1,{}\n1,1,{}\n".format(*cells)), graph)


@pytest.mark.parametrize(
    ("cells", "by_default", "settled"),
    [
        ("0,1,-100", [0, 1, -1], [0, 1, -1]),
        ("0,1,unknown", [0, 1, -1], [0, 1, -1]),
        ("0,1,255", [0, 1, 255], [0, 1, -1]),
        ("a,b,?", [1, 2, 0], [0, 1, -1]),
        ("a,b,Unlabeled", [1, 2, 0], [0, 1, -1]),
        ("a,b,None", [1, 2, 0], [0, 1, -1]),
        ("0.5,1,-999", [0.5, 1, -999], [0.5, 1, np.nan]),
    ],
)
def test_values_that_mean_no_label(tmp_path, cells, by_default, settled):
    path = write(tmp_path, "id,label\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells.split(","))))
    with pytest.warns(gb.GBWarning, match="no_label="):
        assert gb.read_nodes(path).labels.tolist() == by_default
    np.testing.assert_array_equal(gb.read_nodes(path, no_label=cells.split(",")[-1]).labels, settled)
    assert len(gb.read_nodes(path, no_label=[]).labelled) == 3


def test_gephis_captions_are_not_classes(tmp_path):
    path = write(tmp_path, "Id,Label,party\n" + "".join(f"{i},Book {i},{'ab'[i % 2]}\n" for i in range(8)))
    with pytest.warns(gb.GBWarning) as caught:
        assert gb.read_nodes(path).labels is None
    assert "as captions do" in str(caught[0].message)
    assert gb.read_nodes(path, label="party").classes == ["a", "b"]


@pytest.mark.parametrize("header", ["# id x label", "#id x label", "% id x label"])
def test_a_table_of_nodes_with_its_header_in_a_comment(tmp_path, header):
    nodes = gb.read_nodes(write(tmp_path, f"{header}\n1 5 0\n0 6 1\n"), gb.from_edges(([0], [1])))
    assert (nodes.features.tolist(), nodes.labels.tolist()) == ([[6], [5]], [1, 0])


@pytest.mark.parametrize(("delimiter", "half"), [(",", "0.5"), (";", "0,5")])
def test_a_wide_table_reads_as_a_narrow_one_does(tmp_path, delimiter, half):
    def table(last):
        rows = [[f"g{i}" for i in range(70)], [half] * 69 + ["NA"], ["2"] * 70, ["3"] * 69 + [last]]
        return write(tmp_path, "".join(delimiter.join(row) + "\n" for row in rows))

    assert gb.read_nodes(table("4"), fill=9).features.tolist() == [[0.5] * 69 + [9], [2] * 70, [3] * 69 + [4]]
    with pytest.raises(ValueError, match="line 4, column 'g69': 'x'"):
        gb.read_nodes(table("x"))


def test_a_stray_zero_byte_does_not_make_text_utf_16(tmp_path):
    for padding in ("", "x"):
        with pytest.raises(ValueError, match="line 2 holds the control byte"):
            gb.read_edges(write(tmp_path, f"from,to\nAnn{padding}\0 Lee,bo\nbo,cy\ncy,di{padding}\n"))


def test_digits_grouped_by_narrow_spaces_are_features(tmp_path):
    assert gb.read_nodes(write(tmp_path, "id,x\n0,1\u202f000.5\n1,2\xa0000\n")).features.tolist() == [[1000.5], [2000]]


def test_parquet_columns_of_other_types_are_passed_over(tmp_path):
    odd = {
        "blob": [b"\xff", b"a"],
        "tags": [["a"], []],
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table({"src": [0, 1], "dst": [1, 2], **odd}), tmp_path / "e.parquet")
    assert rows_of(gb.read_edges(tmp_path / "e.parquet")) == PATH
    assert gb.read_nodes(tmp_path / "e.parquet").feature_names == ["src", "dst"]


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="edges.csv has brackets nested over 100 deep"):
        gb.read_nodes(write(tmp_path, '{"0":' + "[" * 101 + "]" * 101 + "}"))
    assert gb.read_nodes(write(tmp_path, '{"0": "' + "[" * 101 + '"}')).classes == ["[" * 101]
    monkeypatch.setattr(sniffing, "MOST_COLUMNS", 50)
    with pytest.raises(ValueError, match="over 50 fields"):
        gb.read_edges(write(tmp_path, "1 " * 60))
    monkeypatch.setattr(streams, "LONGEST_LINE", 50)
    with pytest.raises(ValueError, match="line 2 is over 50 bytes"):
        gb.read_edges(write(tmp_path, "a,b\n" + "c" * 60))
    assert gb.read_nodes(write(tmp_path, '{"0": [' + "0.5," * 60 + "1]}")).features.shape == (1, 61)
