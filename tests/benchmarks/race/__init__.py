"""The harness of every benchmark: `jobs` starts processes, `figures` measures, and `report` prints.

`timing` races distcore against its peers. Each contender has processes of its own, so a peer runs as it would
if distcore were not installed. All stay alive through a row and take turns: while one job is timed, the
others sleep on a socket.
"""

import sys
from pathlib import Path

from race.rows import BOTH, KEPT_HEAP, PINNED, Contender, Place, Row, Trial

sys.path.append(str(Path(__file__).resolve().parents[2] / "support"))

__all__ = ["BOTH", "KEPT_HEAP", "PINNED", "Contender", "Place", "Row", "Trial"]
