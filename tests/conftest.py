import os
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--vectors",
        type=Path,
        default=os.environ.get("DISTCORE_VECTORS") or Path(__file__).parent / "vectors" / "cases.json",
        metavar="FILE",
        help="the file of worked cases that tests/test_vectors.py checks (default: $DISTCORE_VECTORS)",
    )
