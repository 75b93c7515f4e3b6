"""`distcore simulate`: rank the all-reduce algorithms on a cluster that need not exist."""

import argparse

from distcore.allreduce.cost import Hardware, Wire, estimate, schedule_of
from distcore.allreduce.spec import BUILT_IN, find_algorithm, parse_spec
from distcore.allreduce.verifier import verify
from distcore.cli.candidates import every_candidate, listed_candidates
from distcore.cli.sizes import format_size, parse_bandwidth, parse_size
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError, DistcoreError

MAX_DEVICES = 8192
"""The work of costing a ring grows as the square of this."""
_MOST_PROVED = 1024
_ITEM_SIZE = 4
_LINKS = {
    "device": "from a device to the others of its host",
    "network": "from a host to other hosts, shared by its devices",
    "cpu": "from a host's memory to its devices, shared by them",
}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "simulate",
        help="rank all-reduce algorithms by a model",
        description="Rank the all-reduce algorithms by a model of latency and bandwidth. Nothing is run.",
    )
    add = parser.add_argument
    add("--hosts", type=int, default=1, metavar="N", help="(default: 1)")
    add("--devices-per-host", type=int, default=8, metavar="N", help="(default: 8)")
    add("--devices-per-process", type=int, default=1, metavar="N", help="(default: 1)")
    add("--size", default="100MB", help="of the float32 tensor (default: %(default)s)")
    add("--algorithms", metavar="SPECS", help="separated by commas (default: all, and those of plugins)")
    add("--cpu", action="store_true", help="the devices are CPUs, so there is no cpu link")
    for name, meaning in _LINKS.items():
        wire = getattr(Hardware(), name)
        add_figure = parser.add_argument_group(f"the {name} link, {meaning}").add_argument
        add_figure(
            f"--{name}-bandwidth",
            default=f"{wire.bandwidth / 1e9:g}GB/s",
            metavar="RATE",
            help="each way, such as 25GB/s or 400Gbit/s (default: %(default)s)",
        )
        add_figure(
            f"--{name}-latency",
            type=float,
            default=wire.latency * 1e6,
            metavar="US",
            help="in microseconds (default: %(default)g)",
        )
    parser.set_defaults(handler=simulate)


def simulate(arguments: argparse.Namespace) -> int:
    hosts, each = arguments.hosts, arguments.devices_per_host
    if min(hosts, each) < 1 or not 2 <= hosts * each <= MAX_DEVICES:
        raise ArgumentError(f"There are {hosts} hosts of {each} devices. Give 2 to {MAX_DEVICES} in all.")
    topology = Topology.regular(hosts, each, arguments.devices_per_process)
    if (size := parse_size(arguments.size)) < _ITEM_SIZE:
        raise ArgumentError(f"--size is {size} B. Give at least {_ITEM_SIZE}, the size of one float32.")
    wires = {name: _wire(arguments, name) for name in _LINKS if not (arguments.cpu and name == "cpu")}
    hardware = Hardware(wires["device"], wires["network"], wires.get("cpu"))
    listed = arguments.algorithms
    specs = every_candidate(topology) if listed is None else listed_candidates(listed)

    rows, left_out = [], {}
    for spec in specs:
        try:
            rows.append((*_cost(spec, topology, hardware, size // _ITEM_SIZE), spec))
        except DistcoreError as error:
            left_out[spec] = error
    if not rows:
        raise ArgumentError("\n".join(f"{spec}: {error}" for spec, error in left_out.items()))

    print(f"All-reduce of {format_size(size)} of float32 on {hosts} x {each} devices.")
    print("These figures are modelled, not measured; `distcore bench --tune` measures a real job.")
    for name, wire in wires.items():
        print(
            f"  {name + ' link':<13}{wire.bandwidth / 1e9:8g} GB/s{wire.latency * 1e6:7g} us  {_LINKS[name]}"
        )
    _print_ranking(sorted(rows, key=lambda row: row[0]), size)
    for spec, reason in left_out.items():
        print(f"Left out {spec}: {reason}")
    return 0


def _wire(arguments: argparse.Namespace, name: str) -> Wire:
    latency, bandwidth = (getattr(arguments, f"{name}_{figure}") for figure in ("latency", "bandwidth"))
    return Wire(latency / 1e6, parse_bandwidth(bandwidth))


def _cost(spec: str, topology: Topology, hardware: Hardware, elements: int) -> tuple[float, int]:
    """Return the seconds and the number of steps."""
    schedule = schedule_of(find_algorithm(spec), topology, elements, on_cpu=hardware.cpu is None)
    if schedule is None:
        raise ArgumentError("It has no schedule to model. Measure it with `distcore bench --tune`.")
    if topology.size <= _MOST_PROVED and any(each.name not in BUILT_IN for each in parse_spec(spec)):
        verify(schedule)  # Or a plugin could come first by leaving work undone.
    return estimate(schedule, topology, hardware, elements, _ITEM_SIZE), len(schedule.steps)


def _print_ranking(rows: list[tuple[float, int, str]], size: int) -> None:
    width = max(len("algorithm"), *(len(spec) for *_, spec in rows))
    print(f"\n{'algorithm':<{width}}{'modelled ms':>14}{'GB/s':>9}{'to best':>11}{'steps':>8}")
    for seconds, steps, spec in rows:
        ratio = seconds / rows[0][0]
        print(f"{spec:<{width}}{seconds * 1e3:14.3f}{size / seconds / 1e9:9.2f}{ratio:10.2f}x{steps:8}")
