"""The test MRR of the recommender tutorial's model, beside that of recent popularity.

    python benchmarks/recommendation.py --data ratings.dat.gz [--seeds 3] [--tiny]

Each rating is ranked among 49 fixed negatives. The baseline's window is chosen on the validation ratings.
"""

import argparse
import contextlib
import io
import runpy
import statistics
from pathlib import Path

TUTORIAL = Path(__file__).resolve().parents[1] / "tutorials" / "temporal_recommendation.py"
WINDOWS = 1, 3, 7, 30, 90  # days
NEGATIVES = {"Uniform": {}, "By earlier ratings": {"weights": "degree"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="user::film::rating::time lines, which the tutorial reads; by default made up")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    args = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):
        lesson = runpy.run_path(str(TUTORIAL))
    models = [lesson["model"], *(lesson["fit"](seed) for seed in range(1, 1 if args.tiny else args.seeds))]

    def popularity(pipe, days):
        return lesson["popularity_mrr"](pipe, days * lesson["DAY"])

    print(
        "| Negatives | Model (range over seeds) | Recent popularity (window) | All-time popularity |\n|---|---|---|---|"
    )
    for name, options in NEGATIVES.items():
        validation, test = (lesson["candidates"](part, 49, fixed_seed=0, **options) for part in ("validation", "test"))
        days = max((popularity(validation, days), days) for days in WINDOWS[: 1 if args.tiny else None])[1]
        own = [lesson["mrr"](model, lesson["with_history"](test)) for model in models]
        print(
            f"| {name} | {statistics.fmean(own):.3f} ({min(own):.3f} to {max(own):.3f}) "
            f"| {popularity(test, days):.3f} ({days} d) | {popularity(test, 10**5):.3f} |"
        )


if __name__ == "__main__":
    main()
