"""Public datasets read with their published counts."""

import pytest
import torch

import gbpipes as gb

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")


@pytest.mark.parametrize(
    ("file", "nodes", "edges", "loops"),
    [
        ("cora/cora.npz", 2708, 10_556, 0),
        ("citeseer/citeseer.npz", 3327, 9104, 0),
        ("soc-Slashdot0902/soc-Slashdot0902.txt.gz", 82_168, 948_464, 78_303),
        ("musae-github/musae_git_edges.csv.gz", 37_700, 289_003, 0),
        ("musae-facebook/musae_facebook_edges.csv.gz", 22_470, 171_002, 179),
        ("NCI1/NCI1_A.txt", 122_747 + 1, 265_506, 0),  # its IDs start at 1
    ],
)
def test_edge_lists(data_dir, file, nodes, edges, loops):
    graph = gb.read_edges(data_dir / file).graph
    assert (graph.num_nodes, graph.num_edges) == (nodes, edges)
    assert (graph.indices == gb.expand_indptr(graph.csc_indptr)).sum() == loops


@pytest.mark.parametrize(("name", "width", "classes", "unlabelled"), [("cora", 1433, 7, 0), ("citeseer", 3703, 6, 15)])
def test_citation_features(data_dir, name, width, classes, unlabelled):
    path = data_dir / name / f"{name}.npz"
    nodes = gb.read_nodes(path, gb.read_edges(path))
    assert (nodes.features.size()[0], len(nodes.classes), (nodes.labels < 0).sum()) == (width, classes, unlabelled)


def test_acm(data_dir):
    edges = gb.read_edges({"paper:by:author": data_dir / "acm/pa.txt", "paper:on:subject": data_dir / "acm/ps.txt"})
    assert edges.graph.num_nodes == {"paper": 4019, "author": 7167, "subject": 60}
    assert edges.graph.num_edges == {"paper:by:author": 13_407, "paper:on:subject": 4019}
    papers = gb.read_nodes(data_dir / "acm/nodes.npz", edges, node_type="paper")
    assert (papers.features.count(), papers.features.size()[0], len(papers.classes)) == (4019, 1902, 3)


def test_movie_ratings(data_dir):
    folder = data_dir / "movietweetings-100k"
    edges = gb.read_edges({"user:rates:movie": folder / "ratings.dat.gz"}, weight=2, time=3, relabel=True)
    assert edges.graph.num_nodes == {"user": 16_554, "movie": 10_506} and edges.graph.total_num_edges == 100_000
    assert edges.graph.edge_attributes["weight"].aminmax() == (0, 10)
    assert edges.node_names["movie"][0] == "0002844"
    movies = gb.read_nodes(folder / "movies.dat.gz", edges, node_type="movie", label=2)
    assert len(movies.labelled) == 10_506 - 66 and movies.classes[movies.labels[0]] == "Crime|Drama"


def test_facebook_pages(data_dir):
    folder = data_dir / "musae-facebook"
    edges = gb.read_edges(folder / "musae_facebook_edges.csv.gz")
    words = gb.read_nodes(folder / "musae_facebook_features.json.gz", edges).features
    pages = gb.read_nodes(folder / "musae_facebook_target.csv.gz", edges, label="page_type")
    assert (words.count(), words.size()[0], len(pages.labelled), len(pages.classes)) == (22_470, 4714, 22_470, 4)
    assert words.read(torch.tensor([10772]))[0].nonzero()[:, 0].tolist() == [979, 2014, 2317, 2534, 3293]


def test_tables_about_molecules(data_dir):
    active = gb.read_nodes(data_dir / "hiv/HIV.csv.gz", label="HIV_active").labels
    assert (len(active), active.sum()) == (41_127, 1443)
    assert gb.read_nodes(data_dir / "hiv/sizes.csv.gz").features.sum(0).tolist() == [1_049_163, 2_259_376]
    sizes = gb.read_nodes(data_dir / "qm9/sizes.csv.gz").features
    assert (len(sizes), sizes.amax(0).tolist()) == (133_885, [9, 26, 29, 56])
    graphs, atoms, owners = (
        gb.read_nodes(data_dir / f"NCI1/NCI1_{name}.txt", label=0).labels
        for name in ("graph_labels", "node_labels", "graph_indicator")
    )
    assert graphs.bincount().tolist() == [2053, 2057]
    assert (len(atoms), len(atoms.unique()), len(owners.unique())) == (122_747, 37, 4110)
