"""Results as Markdown tables."""

import numpy as np

from race.figures import quartiles

COLUMNS = "Backend", "Work", "distcore", "Peer, at its best", "Peer's time", "Speed-up (quartiles)", "Target"


def heading(*columns):
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    """Print a row as soon as it is known. Floats get three digits."""
    texts = (figure(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def table(columns, *rows):
    heading(*columns)
    for cells in rows:
        row(*cells)


def figure(value):
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def duration(seconds):
    scale, unit = (1e6, "µs") if abs(seconds) < 1e-3 else (1e3, "ms")
    return f"{figure(seconds * scale)} {unit}"


def spread(low, middle, high, unit=""):
    return f"{figure(middle)}{unit} ({figure(low)} to {figure(high)})"


def target(value, is_met):
    return figure(value) + ("" if is_met else ", missed")


def speed_ups(result):
    """Yield each peer with the quartiles of its time over distcore's in the same round."""
    ours, *peers = result["contenders"]
    for peer in peers:
        yield peer, quartiles(np.divide(peer["seconds"], ours["seconds"]))


def rows(result):
    """Print a row of `COLUMNS` for each peer."""
    for peer, ratios in speed_ups(result):
        row(
            result["backend"],
            result["title"],
            duration(np.median(result["contenders"][0]["seconds"])),
            f"{peer['name']}: {peer['setting']}",
            duration(np.median(peer["seconds"])),
            spread(*ratios, "×"),  # noqa: RUF001
            "" if peer["target"] is None else target(peer["target"], ratios[1] >= peer["target"]),
        )
