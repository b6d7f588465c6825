"""Stores the pins that are missing from ``pinned/``. It never rewrites one.

    python -m tests.compat.pin --release FOLDER   # with the gbpipes in FOLDER, a checkout of a release
    python -m tests.compat.pin                    # with this checkout: for corrected cases and new features
    python -m tests.compat.pin --show NAME        # print a pipe's batches, to compare with --release

A pin that fails means that the code broke a promise to users. Fix the code.
"""

import argparse
import json
import sys
import traceback


def write(name, entries):
    from tests.compat.pinned_digests import FOLDER

    FOLDER.mkdir(exist_ok=True)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
    (FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def pin_pipes(is_release):
    from tests.compat.pinned_digests import stored
    from tests.compat.pinned_pipes import CORRECTED, PIPES, digests, run

    batches, states = stored("batches"), stored("states")
    for name in PIPES:
        wants_batches = name not in batches and not (is_release and name in CORRECTED)
        if wants_batches or name not in states:
            try:
                result = run(name)
            except Exception:
                print(f"{name} is not pinned: {traceback.format_exc(-1)}")
                continue
            states.setdefault(name, result["state"])
            if wants_batches:
                batches[name] = digests(result)
    write("batches", batches)
    write("states", states)


def pin_pickles():
    from tests.compat.pinned_digests import stored
    from tests.compat.pinned_pickles import OBJECTS, dump

    entries = stored("pickles")
    for name in sorted(OBJECTS.keys() - entries.keys()):
        try:
            entries[name] = dump(name)
        except Exception:
            print(f"{name} is not pinned: {traceback.format_exc(-1)}")
    write("pickles", entries)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", metavar="FOLDER")
    parser.add_argument("--show", metavar="NAME")
    arguments = parser.parse_args()
    if arguments.release:
        sys.path.insert(0, arguments.release)  # which is why gbpipes is imported only after this line
    import gbpipes
    from tests.compat.pinned_pipes import run

    print(f"Using {gbpipes.__path__[0]}", file=sys.stderr)
    if arguments.show:
        print(json.dumps(run(arguments.show), indent=1))
    else:
        pin_pipes(bool(arguments.release))
        pin_pickles()


if __name__ == "__main__":
    main()
