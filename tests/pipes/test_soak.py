import sys

import pytest

from tests.pipes.loading import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")
def test_a_short_soak():
    script = "import runpy, sys; kept = runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    result = run_python(script, ROOT / "benchmarks" / "soak.py", "--tiny")
    assert result.returncode == 0 and result.stdout.endswith("PASSED\n"), result.stdout + result.stderr
