"""Time distcore against its peers, side by side, on an idle machine.

python tests/benchmarks/run.py -k "torch: all-reduce"
"""

import argparse
import importlib
import json
import re
from pathlib import Path

import attrs
from race import report, timing

HERE = Path(__file__).resolve().parent
BACKENDS = ("torch", "jax", "tensorflow")


def all_rows():
    """Return the `ROWS` of every ``rows_*.py``, in an order that keeps few jobs alive."""
    modules = [importlib.import_module(path.stem) for path in sorted(HERE.glob("rows_*.py"))]
    rows = [row for module in modules for row in module.ROWS]
    return sorted(rows, key=lambda row: (row.processes, row.hosts, BACKENDS.index(row.backend)))


def with_blocks(row, blocks):
    if "blocks" not in row.arguments:
        return row
    return attrs.evolve(row, arguments={**row.arguments, "blocks": blocks})


def saved(path, rows):
    """Return the latest result of each row that a file has."""
    results = map(json.loads, path.read_text().splitlines())
    latest = {(result["backend"], result["title"]): result for result in results}
    return [latest[row.backend, row.title] for row in rows if (row.backend, row.title) in latest]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--blocks", type=int, help="the depth of the Llama, in place of 12")
    parser.add_argument("--save", type=Path, metavar="FILE", help="append every sample, as lines of JSON")
    parser.add_argument("--show", type=Path, metavar="FILE", help="report saved samples, and run nothing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as SVG or PNG")
    options = parser.parse_args()
    rows = [row for row in all_rows() if re.search(options.k, str(row))]
    if not rows:
        parser.error(f"No row matches {options.k!r}. --list names them.")
    if options.blocks:
        rows = [with_blocks(row, options.blocks) for row in rows]
    if options.list:
        return print(*rows, sep="\n")
    report.heading(*report.COLUMNS)
    results = []
    for result in saved(options.show, rows) if options.show else timing.run(rows, options.rounds):
        results.append(result)
        report.rows(result)
        if options.save:
            with options.save.open("a") as file:
                print(json.dumps(result), file=file)
    if options.chart:
        importlib.import_module("race.chart").draw(results, options.chart)


if __name__ == "__main__":
    main()
