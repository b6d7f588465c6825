"""After ``gbpipes warmup``, common programs have nothing left to compile."""

import json

import pytest
from numba.core.caching import NullCache

from gbpipes.cli import main, warmup
from tests.pipes.loading import run_python

PROGRAMS = """
import json, re, sys
from pathlib import Path

import torch
from numba.core.dispatcher import Dispatcher
import gbpipes as gb
from gbpipes.cli import main

def compiled():
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("gbpipes.")]
    kernels = [value for held in modules for value in held.values() if isinstance(value, Dispatcher)]
    return {f"{kernel.__name__}{signature}" for kernel in kernels for signature in kernel.signatures}

assert main(["warmup", "--json"]) == 0
before = compiled()
exec(re.search("```python(.*?)```", Path(sys.argv[1]).read_text(), re.S)[1])
assert main(["demo", "--quiet", "--epochs", "1"]) == 0
edges, store = torch.randint(50_000, (2, 500_000)), gb.BasicFeatureStore({("node", None, "x"): torch.rand(50_000, 16)})
graph, links = gb.from_edges(edges), gb.ItemSampler(gb.ItemSet(edges.T, names="seeds"), 512, shuffle=True)
pipe = links.sample_uniform_negative(graph, 1).sample_neighbor(graph, [10, 10]).exclude_seed_edges()
next(iter(gb.DataLoader(pipe.fetch_feature(store, ["x"]).pad_to_fixed_size())))
print(json.dumps([len(before), sorted(compiled() - before)]))
"""


def test_the_readme_the_demo_and_link_prediction_compile_nothing_more(request):
    done = run_python(PROGRAMS, request.config.rootpath / "README.md")
    assert done.returncode == 0, done.stderr
    warmed, more = json.loads(done.stdout.splitlines()[-1])
    assert warmed > 20 and more == []


def test_it_fails_if_nothing_can_be_cached(monkeypatch, capsys):
    monkeypatch.setattr(warmup.read_sources, "_cache", NullCache())
    assert main(["warmup"]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


@pytest.mark.parametrize("dtypes", ["", "int16", "int32,"])
def test_other_dtypes_are_refused(dtypes):
    assert main(["warmup", "--ids", dtypes]) == 2
