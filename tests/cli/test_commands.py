"""The command line, run in this process."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gbpipes as gb
from gbpipes.cli import main
from tests.datasets.files import write


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return command


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Users buy items of their own kind, and only items have features."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    buys = "".join(f"{2 * rng.integers(20) + user % 2};u{user};0,5\n" for user in range(200) for _ in range(3))
    write(folder, "item;user;price\n" + buys, "buys.csv")
    write(folder, "".join(f"u{user} {'ab'[user % 2]}\n" for user in range(200)), "users.txt")
    np.save(folder / "items.npy", np.eye(2, dtype=np.float32)[np.arange(40) % 2])
    arguments = [f"user:buys:item={folder}/buys.csv", "--source", "user", "--target", "0", "--weight", "price"]
    arguments += ["--nodes", f"user={folder}/users.txt", "--no-header", "--label", "1"]
    arguments += ["--nodes", f"item={folder}/items.npy", "--undirected", "--split", "60,20,20"]
    assert main(["convert", *arguments, "-o", str(folder / "data")]) == 0
    return folder / "data"


def test_info_reports_what_convert_wrote(run, shop):
    report = run("info", shop, "--verify", "--json")
    assert [(n["type"], n["count"], n["isolated"]) for n in report["node_types"]] == [("item", 40, 0), ("user", 200, 0)]
    assert report["node_types"][1]["in_degree"] == {"min": 3, "median": 3, "mean": 3, "p99": 3, "max": 3}
    assert [edges["count"] for edges in report["edge_types"]] == [600, 600]
    assert report["tasks"] == [
        {"name": "node_classification", "num_classes": 2, "train": 120, "validation": 40, "test": 40}
    ]
    assert report["bytes"]["features"] == 200 * 8 + 40 * 2 * 4 and report["edge_attributes"]["weight"] == "float32"
    assert "240 nodes, 1,200 edges" in run("info", shop)


def test_info_reads_a_file_or_a_saved_graph(run, tmp_path):
    gb.from_edges(([0], [3])).save(tmp_path / "graph")
    for path in (tmp_path / "graph", write(tmp_path, "0 3\n")):
        assert run("info", path, "--json")["node_types"][0]["isolated"] == 2


def test_profile_suggests_the_sizes_that_a_pipe_would_choose(run, shop, tmp_path):
    arguments = "profile", shop, "--batch-size", 16, "--fanouts", "2,3", "--batches", 12
    report = run(*arguments, "--save-sizes", tmp_path / "sizes.json", "--json")
    assert list(report["stage_ms"]) == ["ItemSampler", "sample_neighbor", "fetch_feature", "pad_to_fixed_size"]
    assert report["layers"][1]["edges"]["each"] == [16 * 3] * 12 and 0 < report["padding_waste"] < 1
    dataset = gb.load_dataset(shop)
    source = gb.ItemSampler(dataset.tasks[0].train_set, 16, shuffle=True, drop_last=True, seed=0)
    expected = source.sample_neighbor(dataset.graph, [2, 3]).pad_to_fixed_size().sizes
    assert gb.FixedSizes.load(tmp_path / "sizes.json").to_dict() == report["fixed_sizes"] == expected.to_dict()


def test_profile_draws(run, shop, tmp_path):
    pytest.importorskip("matplotlib")
    assert "Suggested: gb.FixedSizes(" in run("profile", shop, "--batches", 3, "--plot", tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_learns_from_neighbours(run):
    report = run("demo", "--epochs", 2, "--json")
    assert report["test_accuracy"] > 0.8 and len(report["epochs"]) == 2


def test_the_demo_trains_on_a_typed_dataset(run, shop):
    assert "Test accuracy: 100.0%" in run("demo", "--data", shop, "--epochs", 15, "--batch-size", 32)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 2, "COMMAND"),
        ("convert edges.csv", 2, "required: -o"),
        ("convert edges.csv --label y -o out", 2, "must follow --nodes"),
        ("profile edges.csv --fanouts ten", 2, "such as 10,10"),
        ("convert absent.csv -o out", 1, "no file absent.csv"),
        ("convert sparse.csv -o out", 1, "Pass --relabel to number the nodes from 0, or --no-relabel"),
        ("convert edges.csv --source who -o out", 1, "no such column"),
        ("convert edges.csv --split 1,1,1 -o out", 1, "add up to 1"),
        ("convert edges.csv a:b:c=edges.csv -o out", 1, "must all have a TYPE="),
        ("convert likes=edges.csv -o out", 1, "source:relation:destination"),
        ("convert a:b:c=edges.csv --nodes d=edges.csv -o out", 1, "node type 'd'"),
        ("convert edges.csv --nodes d=edges.csv -o out", 1, "no types"),
        ("convert edges.csv -o edges.csv", 1, "is a file"),
        ("info .", 1, "not saved by gbpipes"),
        ("demo --data edges.csv", 1, "no classes to learn"),
        ("demo --device abacus", 1, "cannot be used"),
        *[(f"{command} --help", 0, "examples:") for command in ("demo", "convert", "info", "profile")],
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(run, tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "src,dst\n0,1\n")
    write(tmp_path, "0,5000000000\n", "sparse.csv")
    assert message in run(*arguments.split(), code=code)
    assert not (tmp_path / "out").exists()


def test_python_m_passes_on_the_exit_code():
    done = subprocess.run([sys.executable, "-m", "gbpipes", "info", "absent"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "gbpipes info: error: There is no file or folder absent.\n")


def test_facebook_pages_from_their_files_to_a_classifier(run, data_dir, tmp_path):
    edges, words, pages = sorted((data_dir / "musae-facebook").glob("*.gz"))
    run("convert", edges, "--undirected", "--nodes", words, "--nodes", pages, "--label", "page_type", "-o", tmp_path)
    assert run("demo", "--data", tmp_path, "--epochs", 1, "--json")["test_accuracy"] > 0.9


@pytest.mark.slow
def test_the_tutorial_does_so_from_python(data_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tutorial", "--data", str(data_dir / "musae-facebook")])
    assert runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / "your_own_files.py"))["accuracy"] > 0.9
