"""``python -m distcore.testing``: run the conformance suite against a backend."""

import argparse
import sys

from distcore.errors import DistcoreError
from distcore.testing import SUITE, run_checks


def main() -> int:
    """Print one line for each check, and return 0 if all passed."""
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
    for name, failures in report.failures.items():
        print(f"{'FAIL' if failures else 'ok  '} {report.seconds.get(name, 0):6.1f} s  {name}")
        for failure in [failure for failure in failures if not failure.endswith("did not finish")][:4]:
            print(f"    {failure}")
    if report.exit_code:
        print(f"The job ended with code {report.exit_code}:\n{report.output[-4000:]}")
    failed = sum(map(bool, report.failures.values()))
    print(f"{len(report.failures) - failed} passed, {failed} failed")
    return 0 if report.passed and report.failures else 1


if __name__ == "__main__":
    sys.exit(main())
