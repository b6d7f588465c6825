"""The command line shows users' text as it is, and never obeys it."""

import json

import pytest

import gbpipes as gb
from gbpipes.cli import info, main, profile
from tests.datasets.files import write


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "source,target\n" + "".join(f"{i},{(i + 1) % 20}\n" for i in range(20)))
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


def test_names_that_look_like_options_are_not_rewritten(run, tmp_path):
    assert "run weight=5 final.csv" in run("info", "./run weight=5 final.csv")[2]
    write(tmp_path, "0,1,0.5\n", "my time=3 x.csv")
    _, out, err = run("convert", "a:r:b=my time=3 x.csv", "-o", "data")
    for text in (out, err, run("info", "data")[1]):
        assert "my time=3 x.csv" in text and "pass --source, --target" in text
    write(tmp_path, "src,dst\n" + "0,1\n" * 9 + "1,my id=3 x\n")
    assert (
        "'my id=3 x' is not an integer ID like the others. Mend it, check the columns, or pass --relabel"
        in run("info", "edges.csv")[2]
    )


def test_control_characters_do_not_reach_the_terminal(run):
    name = "a\x1b[2J\nNote:\x9b\u202e"
    gb.convert_files({f"{name.replace(':', '')}:r:b": "edges.csv"}, "data", name=name)
    for words in (["info", "data"], ["info", name], ["info", "data", f"--{name}"]):
        text = "".join(run(*words)[1:])
        assert "a\\x1b[2J\\nNote:\\x9b\\u202e" in text and text.replace("\n", "").isprintable()
    assert json.loads(run("info", "data", "--json")[1])["name"] == name


def test_json_is_strict_and_alone_on_its_stream(run, monkeypatch):
    monkeypatch.setattr(info, "run", lambda _: print("noise") or {"loss": [float("nan"), float("inf"), 1.5]})
    assert json.loads(run("info", "edges.csv", "--json")[1]) == {"loss": [None, None, 1.5]}


def test_a_plot_does_not_read_a_name_as_a_formula(run, tmp_path):
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        gb.convert_files("edges.csv", "data", name="sales_$US_2024_$EU")
        assert run("profile", "data", "--batches", 1, "--fanouts", "-1,-1", "--plot", "p.svg")[0] == 0
    assert "sales_$US_2024_$EU, batches" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("header", "column", "label", "warns"),
    [
        ("id,f,2020", "2020", 3, False),
        ("shop,2019,2020", "2020", 3, False),
        ("id,f,1", "1", 2, True),
        ("id,f,1", "name:1", 3, False),
        ("id,f,1", "position:1", 2, False),
    ],
)
def test_a_column_whose_name_is_a_number(run, tmp_path, header, column, label, warns):
    write(tmp_path, f"{header}\n" + "".join(f"{i},2,3\n" for i in range(20)), "n.csv")
    code, _, err = run("convert", "edges.csv", "--nodes", "n.csv", "--label", column, "-o", "data")
    assert (code, "name:1" in err) == (0, warns)
    assert gb.load_dataset("data").feature.read("node", None, "label").tolist() == [label] * 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--save-sizes absent/s.json", "no folder absent"),
        ("--save-sizes .", "is a folder"),
        ("--save-sizes edges.csv", "would replace the data"),
        ("--plot edges.csv/p.png", "is a file"),
    ],
)
def test_a_bad_output_path_is_refused_before_the_work(run, monkeypatch, words, message):
    monkeypatch.setattr(profile, "open_source", None)
    code, _, err = run("profile", "edges.csv", *words.split())
    assert code == 1 and message in err


def test_the_flags_for_triples_and_missing_labels(run, tmp_path):
    write(tmp_path, "a\tr\tb\nb\ts\tc\n")
    write(tmp_path, "id,label\na,x\nb,?\nc,y\n", "n.csv")
    words = "convert", "edges.csv", "--relation", 1, "--nodes", "n.csv", "-o", "data"
    assert "in --unlabelled," in run(*words)[2]
    report = json.loads(run(*words, "--unlabelled", "?", "--json")[1])
    assert len(report["edge_types"]) == 2 and report["tasks"][0]["num_classes"] == 2
