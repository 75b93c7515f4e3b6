"""`distcore checkpoint`: look at, check and export a checkpoint, without any framework."""

import argparse
import functools
import json
import re
from collections.abc import Callable

from distcore.checkpoint import store
from distcore.checkpoint.exporting import LAYOUTS, export
from distcore.checkpoint.state.meaning import StateSummary, meaning_of
from distcore.checkpoint.store.documents import encode_value
from distcore.checkpoint.store.problems import brief
from distcore.checkpoint.store.steps import Series
from distcore.cli.sizes import format_size, parse_size
from distcore.cli.terminal import guarded, print_lines, progress_bar, table
from distcore.errors import CheckpointError
from distcore.tensors.dtypes import FLOATS

_PATH = "a checkpoint; a run's directory, for its latest; or weights of safetensors, PyTorch, Orbax or Keras"


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "look at, check or export a checkpoint"
    parser = subparsers.add_parser("checkpoint", help=summary, description=summary, allow_abbrev=False)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, run: Callable[[argparse.Namespace], int], text: str) -> Callable[..., object]:
        own = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        own.set_defaults(handler=lambda arguments: guarded(functools.partial(run, arguments)))
        own.add_argument("path", metavar="PATH", help=_PATH)
        return own.add_argument

    add = action("show", _show, "list the tensors and values, without reading the data")
    add("--json", action="store_true", help="print JSON, for programs")

    add = action("verify", _verify, "read everything and check it; exit with 1 if anything is damaged")
    add("--all", action="store_true", help="check every checkpoint of a run, not only the latest")
    add("-q", "--quiet", action="store_true", help="show no progress")

    add = action("export", _export, "write whole tensors as a Hugging Face model")
    add("destination", metavar="DESTINATION", help="a .safetensors file, or a folder")
    add("--select", default="", metavar="PART", help="only this part, such as model, and names within it")
    add("--layout", choices=LAYOUTS, default="saved", help="whose names and layouts (default: saved)")
    add(
        "--flattened",
        type=json.loads,
        metavar="JSON",
        help="""with --layout, the layers beside a flattened image, as in '{"fc": {"in": 32}}', or '{}'""",
    )
    add(
        "--transpose-kernel",
        type=json.loads,
        metavar="JSON",
        help="""with --layout, a plain nest's transposed convolutions, as in '{"up": false}', or '{}'""",
    )
    add("--dtype", choices=FLOATS, help="convert floating-point tensors")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of each file in a folder (default: 5GB)")
    add("--overwrite", action="store_true", help="replace a model that is already there")
    add("-q", "--quiet", action="store_true", help="show no progress")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _show(arguments: argparse.Namespace) -> int:
    earlier = [folder.locate() for folder in Series(arguments.path).checkpoints()[:-1]]
    with store.open_checkpoint(arguments.path) as reader:
        if arguments.json:
            print(json.dumps(_document(reader), indent=2), flush=True)
        else:
            print_lines(_listing(reader) + [f"Earlier: {other}" for other in reversed(earlier)])
        reader.check_files()
    return 0


def _listing(reader: store.Reader) -> list[str]:
    framework = StateSummary.of(reader).framework
    origin = f"saved by {_counted(reader.world_size, 'rank')}{f' of {framework}' if framework else ''}"
    rows = {key: (key, "", "", "", "", f"= {brief(value)}") for key, value in reader.values.items()}
    rows |= {key: (key, "", "", "", "", "one for each rank") for key in reader.per_rank}
    rows |= {key: (key, "", "", "", "", f"not read: {kind}") for key, kind in reader.skipped.items()}
    for key, info in reader.tensors.items():
        if key in reader.aliases:
            stored = ("", "", f"tied to {reader.aliases[key]}")
        else:
            dims = " ".join(meaning_of(reader, key).dims or ())
            stored = (format_size(info.nbytes), str(info.slices), dims)
        rows[key] = (key, info.dtype, str(list(info.shape)), *stored)
    count = _counted(len(reader.tensors) - len(reader.aliases), "tensor")
    in_counting_order = sorted(rows, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key))
    return [
        f"{reader.path}: {origin if reader.format == 'distcore' else reader.format}",
        *table([("key", "dtype", "shape", "size", "slices", ""), *map(rows.__getitem__, in_counting_order)]),
        f"{count}, {format_size(reader.nbytes)}",
    ]


def _document(reader: store.Reader) -> dict[str, object]:
    tensors = {
        key: {
            "dtype": info.dtype,
            "shape": info.shape,
            "slices": info.slices,
            "meaning": encode_value(info.meaning),
        }
        for key, info in reader.tensors.items()
    }
    return {
        "path": reader.path,
        "format": reader.format,
        "world_size": reader.world_size,
        "bytes": reader.nbytes,
        "tensors": tensors,
        "aliases": dict(reader.aliases),
        "values": {key: encode_value(value) for key, value in reader.values.items()},
        "per_rank": list(reader.per_rank),
    } | ({"skipped": dict(reader.skipped)} if reader.skipped else {})


def _verify(arguments: argparse.Namespace) -> int:
    series = Series(arguments.path)
    paths = [folder.locate() for folder in series.checkpoints()][0 if arguments.all else -1 :]
    if arguments.all and (complete := series.complete()):
        paths += [series.folder(step).locate() for step in series.lost(complete)]
    problems = [problem for path in paths for problem in _problems(path, arguments.quiet)]
    if problems:
        more = f" There are {len(problems) - 1} more problems." if problems[1:] else ""
        raise CheckpointError(problems[0] + more)
    return 0


def _problems(path: str, quiet: bool) -> list[str]:
    try:
        with store.open_checkpoint(path) as reader, progress_bar("Verifying", quiet=quiet) as progress:
            problems = reader.verify(progress)
    except CheckpointError as error:
        problems = [str(error)]
    if problems:
        print_lines([f"{path}: FAILED", *(f"  {problem}" for problem in problems)])
    else:
        checked = "every checksum matches" if reader.has_checksums else "readable, but has no checksums"
        print_lines([f"{path}: ok, {checked}"])
    return problems


def _export(arguments: argparse.Namespace) -> int:
    with progress_bar("Exporting", quiet=arguments.quiet) as progress:
        written = export(
            arguments.path,
            arguments.destination,
            select=arguments.select,
            layout=arguments.layout,
            flattened=arguments.flattened,
            transpose_kernel=arguments.transpose_kernel,
            dtype=arguments.dtype,
            max_shard_bytes=parse_size(arguments.max_shard_size),
            overwrite=arguments.overwrite,
            progress=progress,
        )
    print_lines(written)
    return 0
