"""The support table. Each row asks a question of the backends' classes, and holds no answer."""

import ast
import functools
import tomllib

from source import ROOT, defined, lineage, members, parse

FEATURES = {
    "Collectives": {
        "[Collectives](collectives.md) between processes": "Backend.engine",
        "The same in traced code, outside `rt.manual`": "Backend.traces_collectives TensorOps.is_tracing",
        "`inplace=True` writes to mutable inputs": "TensorOps.write",
        "[Sparse tensors](batch-all-reduce.md#sparse-tensors) stay sparse": "TensorOps.entries",
        "A [started reduction](batch-all-reduce.md#not-waiting) uses the engine on its own thread": (
            "Backend.engine Backend.engine_takes_threads"
        ),
        "The framework's own collective among the devices of one process": "LocalDevices.all_reduce",
    },
    "Sharded tensors": {
        "[`rt.shard`, `rt.reshard`](sharded-tensors.md) and the annotations": "Sharding.from_shards",
        "[`rt.manual`](sharded-tensors.md#per-device-code), and collectives inside it": "Sharding.per_device",
        "Gradients through both": "TensorOps.linear",
        "Uneven sizes in the framework's own type, and not as `dc.Tiled`": "Sharding.pad",
        "[`rt.variable` and `rt.wrap`](variables.md)": "Sharding.new_variable Sharding.wrap_variable",
    },
    "Training": {
        "[`rt.distribute` and `rt.create`](training.md), under any [plan](plans.md)": (
            "Training.distribute Training.create"
        ),
        "`rt.value_and_grad` and `rt.accumulate`": "Backend.differentiates Training.value_and_grad",
        "[`rt.compare`](training.md#checking-your-own-model)": "Training.stepper",
        "[`defer=True`](batch-all-reduce.md#in-training)": "Training.flush",
        "`rt.no_sync()` puts off the reduction": "Training.no_sync",
        "Under a plan that splits parameters, a batch is a global tensor": "Training.global_batches",
    },
    "Checkpoints, roles and failures": {
        "[Saving and loading](checkpoints.md)": "Checkpoints.open",
        "[`rt.place` and `rt.locate`](placement.md)": "Roles.move Roles.device_of",
        "A placed layer computes on its device": "Roles.compute_on",
        "[Parameter servers](parameter-servers.md)": "Servers.share",
        "[The framework's own collectives](failures.md#inside-a-frameworks-own-collectives) can be aborted, "
        "on some or all engines": "Backend.abort",
    },
}
"""For each feature, the members of the contract that it takes."""

INTRODUCTION = """\
# What each backend supports

The answers are read from the backends' source. A backend has a feature if it implements, or declares as true,
the members of the [contract](plugins.md#the-rest-of-the-contract) in the last column. What the core provides
is the same on all: nests, means, compression, algorithms, shared memory, the checks and the watchdog.
[Errors and limits](errors-and-limits.md#limits) leads to what a "yes" leaves out.
"""


def page():
    plugins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["distcore"]
    packages = [module.partition(".")[0] for module in plugins.values()]
    lines = [INTRODUCTION.rstrip()]
    for topic, features in FEATURES.items():
        lines += [
            "",
            row(topic, *(f"`{name}`" for name in plugins), "Contract"),
            "|---" * (len(plugins) + 2) + "|",
        ]
        for feature, needs in features.items():
            answers = [all(provides(package, need) for need in needs.split()) for package in packages]
            contract = ", ".join(f"`{need}`" for need in needs.split())
            lines.append(row(feature, *("yes" if answer else "no" for answer in answers), contract))
    return "\n".join(lines) + "\n"


def row(*cells):
    return f"| {' | '.join(cells)} |"


@functools.cache
def lineages(package):
    """Return the ancestry of each class of a plugin, those in its top-level files first."""
    files = sorted((ROOT / "plugins" / package).rglob("*.py"), key=lambda file: (len(file.parts), file))
    modules = [".".join(file.relative_to(ROOT / "plugins").with_suffix("").parts) for file in files]
    found = [each for module in modules for each in defined(module, parse(module).body).values()]
    return [lineage(each) for each in found if isinstance(each.node, ast.ClassDef)]


def provides(package, need):
    interface, name = need.split(".")
    for classes in lineages(package):
        if contract := next((cls for cls in classes[1:] if cls.name == interface), None):
            if name not in members(contract):
                raise SystemExit(f"The contract has no {need}. Correct the row in {__file__}.")
            owner = next(cls for cls in classes if name in members(cls))
            node = members(owner)[name].node
            if isinstance(node, ast.FunctionDef):
                return owner != contract and not refuses(node)
            return ast.literal_eval(node.value)
    return False


def refuses(function):
    body = function.body[bool(ast.get_docstring(function)) :]
    return isinstance(body[0], ast.Raise) or ast.unparse(function.returns) == "NoReturn"
