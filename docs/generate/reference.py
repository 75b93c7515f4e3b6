"""The API reference: every name in the `__all__` of a public module."""

import ast
import copy
import re

from source import ROOT, decorators, defined, find, lineage, members, parse, public_names

# The tests pin what is public, so their lists decide here too.
SURFACE = defined("surface", ast.parse((ROOT / "tests/support/surface.py").read_bytes()).body)
FOR_USERS, FOR_PLUGINS, MADE_BY_DISTCORE, INTERNAL, ONLY = (
    ast.literal_eval(SURFACE[name].node.value)
    for name in ("FOR_USERS", "FOR_PLUGINS", "MADE_BY_DISTCORE", "INTERNAL", "ONLY")
)
MODULES = [*FOR_USERS, "distcore_torch.ddp", "distcore_torch.rows", *FOR_PLUGINS]

INTRODUCTION = """\
# API reference

These names are public, and no others. `dc` is `distcore`, and `rt` is the [`Runtime`](#runtime) that
`dc.init` returns. The modules from `distcore.backend` on are for [plugin authors](plugins.md).

Each entry has the first paragraph of its docstring; `help()` shows the rest, with the types. A default of
`...` is computed. A class that is given without arguments is made by distcore, or is for subclassing. A
subclass must define what is marked *abstract*.
"""


def page():
    homes = {}
    for module in MODULES:
        for name in public_names(module):
            if definition := find(module, name):
                homes.setdefault(definition, module)
    lines = [INTRODUCTION, "| Module | Holds |", "|---|---|"]
    lines += [f"| [`{m}`](#{m.replace('.', '')}) | {summary(ast.get_docstring(parse(m)))} |" for m in MODULES]
    for module in MODULES:
        lines += ["", f"## {module}", *section(module, homes)]
    return "\n".join(lines) + "\n"


def section(module, homes):
    """A name that several modules export is described under the first."""
    found = list(filter(None, (find(module, name) for name in public_names(module))))
    own = {each: contents(each, homes) for each in found if homes[each] == module}
    own = dict(sorted(own.items(), key=lambda item: item[0].name not in ("init", "Runtime")))
    lines = [entry(each, homes) for each, inside in own.items() if not inside]
    lines = ["", *lines] if lines else []
    if repeated := [f"`{each.name}`" for each in found if each not in own]:
        lines += ["", f"Also here, and described above: {', '.join(repeated)}."]
    for each, inside in own.items():
        if inside:
            lines += ["", f"### {each.name}", "", entry(each, homes).removeprefix("- "), "", *inside]
    return lines


def contents(cls, homes):
    """List the members of a class, with those of its private bases. Overrides are left to the public base."""
    if not isinstance(cls.node, ast.ClassDef):
        return []
    inherited = {name for base in lineage(cls)[1:] if base in homes for name in members(base)}
    found = {}
    for owner in [cls, *(base for base in lineage(cls)[1:] if base not in homes)]:
        for name, each in with_attributes(owner).items():
            if name not in found or (each.doc and not found[name].doc):
                found[name] = each
    shown = [
        each for name, each in found.items() if not name.startswith(("_", "(")) and name not in inherited
    ]
    shown += [found["__call__"]] if "__call__" in found and "__call__" not in inherited else []
    shown = [each for each in shown if each.name not in INTERNAL.get(cls.name, ())]
    shown = [each for each in shown if each.name in ONLY.get(cls.name, [each.name])]
    arguments = {part.partition("=")[0] for part in constructor(cls).strip("()").split(", ")}
    bare = [each for each in shown if not each.doc and not is_called(each.node)]
    attributes = ", ".join(f"`{each.name}`" for each in bare if each.name not in arguments)
    lines = [entry(each, homes, method=True) for each in shown if each not in bare]
    return [f"- {attributes}", *lines] if attributes else lines


def with_attributes(cls):
    """Return the members of a class, and the attributes that its constructor sets."""
    own = members(cls)
    assigned = defined(cls.module, own["__init__"].node.body) if "__init__" in own else {}
    names = {name: name.removeprefix("self.") for name in assigned if re.fullmatch(r"self\.\w+", name)}
    return {short: assigned[name]._replace(name=short) for name, short in names.items()} | own


def entry(definition, homes, method=False):
    node, marks, call, notes = definition.node, decorators(definition.node), "", []
    if isinstance(node, ast.ClassDef):
        call = constructor(definition)
        bases = [ast.unparse(base) for base in node.bases]
        notes = [f"a `{base}`" for base in bases if find(definition.module, base) in homes or "Error" in base]
        notes = [re.sub(r"^a (?=`[AEIOU])", "an ", note) for note in notes]
    elif is_called(node):
        call = signature(definition, skip=method and "staticmethod" not in marks)
    notes += ["*abstract*"] * ("abstractmethod" in marks) + ["on the class"] * ("classmethod" in marks)
    head = ", ".join([f"`{definition.name}{call}`", *notes])
    return f"- {head}: {summary(definition.doc)}" if definition.doc else f"- {head}"


def is_called(node):
    return isinstance(node, ast.FunctionDef) and not any(
        mark.endswith("property") for mark in decorators(node)
    )


def constructor(cls):
    """Return the arguments of a class that programs make."""
    if cls.name in MADE_BY_DISTCORE:
        return ""
    if init := next(
        (members(each)["__init__"] for each in lineage(cls) if "__init__" in members(each)), None
    ):
        return signature(init, skip=True)
    marks = " ".join([*decorators(cls.node), *map(ast.unparse, cls.node.bases)])
    if not re.search(r"attrs\.|NamedTuple", marks):
        return ""
    positional, named = [], []
    for name, member in members(cls).items():
        if isinstance(member.node, ast.AnnAssign) and "ClassVar" not in ast.unparse(member.node.annotation):
            options = field_options(cls.module, member.node.value)
            if options.get("init") != "False":
                default = f"={options['default']}" if "default" in options else ""
                only_named = "kw_only=True" in marks or options.get("kw_only") == "True"
                (named if only_named else positional).append(name.lstrip("_") + default)
    return f"({', '.join(positional + ['*'] * bool(named) + named)})"


def field_options(module, value):
    if value is None:
        return {}
    if not ast.unparse(value).startswith("attrs.field("):
        return {"default": ast.unparse(literal(module, value))}
    options = {keyword.arg: ast.unparse(literal(module, keyword.value)) for keyword in value.keywords}
    return options | ({"default": "..."} if "factory" in options else {})


def literal(module, value):
    """Return a default with the value of any constant in place of its name, or else `...`."""
    if isinstance(value, ast.Name) and (constant := find(module, value.id)):
        return literal(constant.module, getattr(constant.node, "value", ast.Constant(...)))
    is_computed = any(isinstance(node, ast.Call | ast.Name | ast.Lambda) for node in ast.walk(value))
    return ast.Constant(...) if is_computed and not isinstance(value, ast.Attribute) else value


def signature(function, skip):
    """Return the arguments with their defaults and without their types. `skip` drops `self`."""
    arguments = copy.deepcopy(function.node.args)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [value and literal(function.module, value) for value in defaults]
    if skip:
        (arguments.posonlyargs or arguments.args).pop(0)
    return f"({ast.unparse(arguments)})"


def summary(doc):
    return re.sub(r":\w+:(?=`)", "", " ".join(doc.split("\n\n")[0].split()).replace("``", "`"))
