"""Run by a Python that has GraphBolt: opens the datasets of each request, and answers with what they hold."""

import contextlib
import json
import sys
import warnings

from dgl import graphbolt as gb

from tests.datasets.ondisk_samples import summary

warnings.simplefilter("ignore")
for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        answer = summary(gb.OnDiskDataset(**json.loads(line)).load())
    print("answer", json.dumps(answer), flush=True)
