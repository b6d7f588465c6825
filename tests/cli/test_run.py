import json
import os
import subprocess
import sys
from pathlib import Path

import gbpipes
from gbpipes.cli import main

SCRIPT = """
import atexit, json, multiprocessing, sys
import dgl.graphbolt as gb
import dgl.nn as dglnn
import neighbour

class Answer(list):
    pass

def in_child():
    return Answer([gb.__name__, dglnn.SAGEConv.__module__.split(".")[0]])

def at_exit():
    print(json.dumps(sys.modules["__main__"].report))

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        report = [sys.argv, sys.path[0], __file__, pool.apply_async(in_child).get(200)]
    atexit.register(at_exit)
    raise ValueError("the script's own")
"""


def run(folder, *words):
    """With a DGL that does not load."""
    (folder / "broken").mkdir()
    (folder / "broken" / "dgl.py").write_text("raise OSError('no binary')")
    path = os.pathsep.join([str(folder / "broken"), str(Path(gbpipes.__file__).parents[1])])
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": path}, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-m", "gbpipes", "run", *words], timeout=300, **options)


def test_a_script_runs_as_under_python(tmp_path):
    folder = tmp_path.resolve() / "code"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "neighbour.py").touch()
    words = [os.path.join("code", "train.py"), "--help", "--", "--json", "-x"]
    done = run(tmp_path, *words)
    assert done.stderr.splitlines() == [
        "Traceback (most recent call last):",
        f'  File "{folder / "train.py"}", line 20, in <module>',
        """    raise ValueError("the script's own")""",
        "ValueError: the script's own",
    ]
    assert json.loads(done.stdout) == [words, str(folder), str(folder / "train.py"), ["gbpipes", "gbpipes"]]
    assert done.returncode == 1


def test_the_exit_status_is_the_scripts(tmp_path):
    (tmp_path / "stop.py").write_text("raise SystemExit(7)")
    done = run(tmp_path, "stop.py")
    assert (done.returncode, done.stdout, done.stderr) == (7, "", "")


def test_usage(tmp_path, capsys):
    assert [main(["run", *words]) for words in ([], [str(tmp_path / "none.py")], ["--help"])] == [2, 2, 0]
    assert "none.py: No such file" in capsys.readouterr().err
