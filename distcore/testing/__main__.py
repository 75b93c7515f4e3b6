"""``python -m distcore.testing``: run the conformance suite against a backend."""

import argparse
import sys
from collections import Counter

from distcore.errors import DistcoreError
from distcore.testing import SUITE, Report, run_checks

_MARKS = {"passed": "ok", "failed": "FAIL", "not applicable": "n/a"}


def main() -> int:
    """Print one line for each check, and return 0 if some passed and none failed."""
    parser = argparse.ArgumentParser(prog="python -m distcore.testing", description=__doc__)
    parser.add_argument("files", nargs="*", default=SUITE, help="files of checks (default: the suite)")
    parser.add_argument("--backend", required=True)
    parser.add_argument("-n", "--processes", type=int, default=1)
    parser.add_argument("--devices-per-process", type=int, default=1)
    parser.add_argument("--no-shared-memory", dest="shared_memory", action="store_false")
    parser.add_argument("--tracer", metavar="MODULE:NAME", help="also run under this, such as jax:jit")
    parser.add_argument(
        "-k", dest="select", default="", metavar="TEXT", help="only checks with this in the name"
    )
    parser.add_argument("--timeout", type=float, default=600.0, help="seconds for the whole job")
    try:
        report = run_checks(**vars(parser.parse_args()))
    except (DistcoreError, OSError) as error:
        parser.error(str(error))
    verdicts = {name: _verdict(report, name) for name in report.failures}
    for name, verdict in verdicts.items():
        note = f" (needs {report.absent[name]})" if name in report.absent else ""
        if verdict != "not run":
            print(f"{_MARKS[verdict]:4} {report.seconds.get(name, 0):6.1f} s  {name}{note}")
        for failure in _mistakes(report, name)[:4]:
            print(f"    {failure}")
    if report.exit_code:
        print(f"The job ended with code {report.exit_code}:\n{report.output[-4000:]}")
    counts = Counter({"passed": 0, "failed": 0})
    counts.update(verdicts.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 0 if report.passed and counts["passed"] else 1


def _mistakes(report: Report, name: str) -> list[str]:
    """Return a check's failures, apart from not finishing."""
    return [failure for failure in report.failures[name] if not failure.endswith("did not finish")]


def _verdict(report: Report, name: str) -> str:
    if not report.failures[name]:
        return "not applicable" if name in report.absent else "passed"
    # The first check that did not finish is the one in which the job ended.
    first = next((each for each, found in report.failures.items() if found != _mistakes(report, each)), None)
    return "failed" if _mistakes(report, name) or name == first else "not run"


if __name__ == "__main__":
    sys.exit(main())
