"""Building a graph from three made-up tables, beside RelBench's `make_pkey_fkey_graph`. Linux only.

    python benchmarks/tables.py [--rows 10000000] [--tiny]

The comparison needs `pip install relbench pytorch_frame torch_geometric`. Both builders get the same `Database`, and
turn every column into tensors. RelBench also computes statistics of each column, and needs keys that are row
numbers; gbpipes also puts each node's edges in time order, ready for sampling. Each case runs in a process of its own,
after a small run that loads its code. Memory is the peak resident size, less that with the input alone.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

SCHEMA = {
    "keys": {"customer": "id", "product": "id", "order": "id"},
    "links": {"order.customer": "customer", "order.product": "product"},
    "times": {"order": "at"},
}
CASES = {
    "relbench": "RelBench, from its `Database`",
    "database": "gbpipes, from the same `Database`",
    "arrow": "gbpipes, from Arrow tables",
    "names": "gbpipes, from Arrow tables with text keys",
    "parquet": "gbpipes, from Parquet files",
    "csv": "gbpipes, from CSV files",
}


def make_tables(rows, text_keys=False):
    """90% of the rows are orders, in no order, and a few products have most of them."""
    rng = np.random.default_rng(0)
    customers, products, orders = rows * 9 // 100, rows // 100, rows * 9 // 10

    def key(ids):
        return pa.array(ids * 7919 + 10**10).cast(pa.string()) if text_keys else ids

    def category(word, count, size):
        return pa.array([f"{word} {i}" for i in range(count)]).take(rng.integers(count, size=size))

    columns = {
        "customer": {
            "id": key(np.arange(customers)),
            "age": rng.integers(18, 90, customers),
            "town": category("town", 500, customers),
        },
        "product": {
            "id": key(np.arange(products)),
            "price": rng.integers(10**4, size=products) / 100,
            "brand": category("brand", 50, products),
        },
        "order": {
            "id": key(np.arange(orders)),
            "customer": key(rng.integers(customers, size=orders)),
            "product": key((products * rng.random(orders) ** 3).astype(np.int64)),
            "at": rng.integers(1_600_000_000, 1_700_000_000, orders).astype("datetime64[s]"),
            "amount": rng.integers(10**4, size=orders) / 100,
            "channel": category("shop", 5, orders),
        },
    }
    return {name: pa.table(own) for name, own in columns.items()}


def as_database(tables):
    from relbench.base import Database, Table

    frames = {name: table.to_pandas(coerce_temporal_nanoseconds=True) for name, table in tables.items()}
    own = {name: Table(frame, {}, "id") for name, frame in frames.items()}
    return Database(own | {"order": Table(frames["order"], {"customer": "customer", "product": "product"}, "id", "at")})


def relbench_graph(database):
    from relbench.modeling.graph import make_pkey_fkey_graph
    from torch_frame import categorical, numerical

    kinds = {
        "customer": {"age": numerical, "town": categorical},
        "product": {"price": numerical, "brand": categorical},
        "order": {"amount": numerical, "channel": categorical},
    }
    return make_pkey_fkey_graph(database, kinds)[0]


def prepare(case, rows, folder):
    """A function that builds the case's graph."""
    import gbpipes as gb

    tables = make_tables(rows, text_keys=case == "names")
    if case in ("relbench", "database"):
        database = as_database(tables)
        return lambda: (relbench_graph if case == "relbench" else gb.from_tables)(database)
    if case in ("parquet", "csv"):
        for name in tables:
            path = folder / f"{name}.{case}"
            if case == "csv":
                pyarrow.csv.write_csv(tables[name], path, pyarrow.csv.WriteOptions(quoting_style="none"))
            else:
                pyarrow.parquet.write_table(tables[name], path)
            tables[name] = path
    return lambda: gb.from_tables(tables, **SCHEMA)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(case, rows):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(case, 2000, folder)()
        build = prepare(case, rows, folder)
        pa.default_memory_pool().release_unused()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
        result = build()
        figures = [time.perf_counter() - start, time.process_time() - cpu, megabytes("VmHWM") - before]
        if case == "relbench":
            return [*figures, megabytes("VmRSS") - before, result.num_edges]
        result.save(folder / "saved")
        size = sum(path.stat().st_size for path in (folder / "saved").rglob("*.npy")) / 1e6
        return [*figures, size, result.graph.total_num_edges]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--case", choices=CASES, help="run this one here, and print its figures as JSON")
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case, args.rows)))
        return
    has_relbench = all(importlib.util.find_spec(name) for name in ("relbench", "torch_frame", "torch_geometric"))
    print("| Builder | Seconds | CPU seconds | Peak MB | Result MB | Edges |\n|---|---|---|---|---|---|")
    for case in ["csv"] if args.tiny else list(CASES)[0 if has_relbench else 2 :]:
        if args.tiny:
            figures = measure(case, 2000)
        else:
            command = [sys.executable, __file__, "--case", case, "--rows", str(args.rows)]
            figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
        print("| {} | {:.1f} | {:.1f} | {:,.0f} | {:,.0f} | {:,} |".format(CASES[case], *figures), flush=True)


if __name__ == "__main__":
    main()
