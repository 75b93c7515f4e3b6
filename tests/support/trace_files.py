"""Reading a timeline by the rules of the Chrome trace format."""

import json
from collections import defaultdict
from pathlib import Path


def read_trace(path):
    """Return each process's slices by its name, once they are known to nest on every track."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    tracks = {(each["pid"], each["tid"]): [] for each in events if each["name"] == "thread_name"}
    found = defaultdict(list, {name: [] for name in names.values()})
    for each in sorted((each for each in events if each["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        ends = tracks[each["pid"], each["tid"]]
        while ends and ends[-1] <= each["ts"]:
            ends.pop()
        assert min(each["ts"], each["dur"]) >= 0
        assert not ends or each["ts"] + each["dur"] <= ends[-1], f"{each} outlasts its parent"
        ends.append(each["ts"] + each["dur"])
        found[names[each["pid"]]].append(each)
    return found


def named(slices, name):
    return [each for each in slices if each["name"] == name]
