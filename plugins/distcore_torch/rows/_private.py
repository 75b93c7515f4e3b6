"""The private names of PyTorch that batches need, and what distcore patches for them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.modules import module as modules
from torch.utils import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

_frames = torch._C._dynamo.eval_frame
set_compiler = _frames.set_eval_frame
"""Install the hook through which torch.compile sees Python's calls, or None, and return the one before."""
legacy_reduction = torch.nn._reduction.legacy_get_string
no_torch_function = torch._C._disabled_torch_function_impl
outside_transforms = torch._C._DisableFuncTorch
is_in_transform = torch._C._are_functorch_transforms_active


def uncompiled(function: Function) -> Function:
    """Have torch.compile start with what a function calls, and not with the function."""
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(
        function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    )
    return function


def count_as_compiled() -> None:
    """Keep ``fullgraph=True`` from reporting that a call compiled nothing."""
    if (count := getattr(_frames, "set_fullgraph_compiled_frame_count", None)) and (before := count(-1)) >= 0:
        count(before + 1)


def constant_node(value: int) -> Any:
    """Return what a `torch.SymInt` holds to stand for a known number."""
    from torch.fx.experimental._constant_symnode import ConstantIntNode

    return ConstantIntNode(value)


def holder(kind: Any, shape: list[int], like: torch.Tensor) -> Any:
    """Return a tensor of a subclass that has no values of its own."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def innermost_mode() -> Any:
    """Return the function mode that was entered last, if there is one."""
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def writes(operator: Any) -> list[int | str]:
    """Return the position, or else the name, of each argument that an ATen operator changes."""
    arguments = enumerate(operator._schema.arguments)
    return [a.name if a.kwarg_only else i for i, a in arguments if a.alias_info and a.alias_info.is_write]


def hook_tables(module: torch.nn.Module | None) -> list[dict[int, Any]]:
    """Return the dicts with the hooks around a module's calls or, for None, around every module's."""
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return [
        getattr(module, f"_{name}") if module is not None else getattr(modules, f"_global_{name}")
        for name in names
    ]


_EMPTY_MODULE = frozenset(vars(torch.nn.Module()))


def is_bookkeeping(name: str) -> bool:
    """Whether every module has an attribute of this name."""
    return name in _EMPTY_MODULE


def children_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict with a module's children."""
    return module._modules


def intercept_functions(intercept: Callable[..., Any]) -> None:
    """Send each ``Function.apply`` to ``intercept(apply, function, *args, **kwargs)``.

    Custom autograd functions are the one way into autograd that ignores ``__torch_function__``.
    """
    native = vars(torch._C._FunctionBase)["apply"]

    @uncompiled
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(native.__get__(None, cls), cls, *args, **kwargs)

    torch.autograd.function._SingleLevelFunction.apply = classmethod(apply)


def has_setup_context(function: Any) -> bool:
    """Whether a custom autograd function's ``forward`` goes without the context."""
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def intercept_backward_hooks(intercept: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """Show a function what runs a module's backward hooks, with the call's inputs and then its outputs."""
    kind = torch.utils.hooks.BackwardHook
    native = kind._apply_on_tensors

    def apply_on_tensors(self: Any, register: Any, values: tuple[Any, ...]) -> Any:
        intercept(self, values)
        return native(self, register, values)

    kind._apply_on_tensors = apply_on_tensors


def intercept_checkpoints(prepare: Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Any, ...]]]) -> None:
    """Let a function replace what a non-reentrant checkpoint runs again, and the arguments that it saves."""
    native = checkpoint._checkpoint_without_reentrant_generator
    settings = native.__code__.co_argcount - 1

    @functools.wraps(native)
    def start(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, saved = prepare(function, args[settings:])
        return native(function, *args[:settings], *saved, **kwargs)

    checkpoint._checkpoint_without_reentrant_generator = start


def intercept_saving(convert: Callable[[Any], Any]) -> None:
    """Have ``torch.save`` write ``convert(value)`` in place of a value."""
    native = torch.serialization._save

    @functools.wraps(native)
    def save(value: Any, *args: Any, **kwargs: Any) -> Any:
        return native(convert(value), *args, **kwargs)

    torch.serialization._save = save


def intercept_scripts(intercept: Callable[..., Any]) -> None:
    """Send each call of TorchScript, which ignores ``__torch_function__``, through a function."""
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):

        def call(self: Any, /, *args: Any, _native: Any = kind.__call__, **kwargs: Any) -> Any:
            return intercept(functools.partial(_native, self), *args, **kwargs)

        kind.__call__ = uncompiled(call)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are views of the same values."""
    return bool(torch._C._is_alias_of(first, second))


unseen = torch._C.DisableTorchFunction
"""A scope in which neither function modes nor subclasses see calls."""
without_mode = torch.overrides._pop_mode_temporarily
"""A scope without the function mode that was entered last."""


def intercept_compiler(runs_eagerly: Callable[[Any], bool]) -> None:
    """Have torch.compile pass over calls that a function picks by their variables, not over theirs."""

    @functools.cache
    def patch() -> None:
        from torch._dynamo import convert_frame

        native = convert_frame.CatchErrorsWrapper.__call__

        def convert(self: Any, frame: Any, *args: Any) -> Any:
            if convert_frame.trace_rules.check(frame.f_code) or not runs_eagerly(frame.f_locals.values()):
                return native(self, frame, *args)
            count_as_compiled()
            return convert_frame.ConvertFrameReturn(apply_to_code=False)

        convert_frame.CatchErrorsWrapper.__call__ = convert

    # The compiler takes seconds to import, so this waits until the program wants it.
    if "torch._dynamo.convert_frame" in sys.modules:
        return patch()
    compile_natively = torch.compile

    @functools.wraps(compile_natively)
    def compile(*args: Any, **kwargs: Any) -> Any:
        patch()
        return compile_natively(*args, **kwargs)

    torch.compile = compile
