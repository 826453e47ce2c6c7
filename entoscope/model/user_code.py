"""Code that the caller has put into a model: hooks, patched forwards, classes of their own.

It may do anything, such as `x[:, -1] += v`, so a model that has any runs each prompt alone and whole.
"""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from entoscope.internals.of_torch import MODULE_ATTRIBUTES, hook_tables, takes_keywords, uncompiled
from entoscope.model.internals import shown_name

# Those that run models, and those whose decorators they use.
_LIBRARIES = (
    "torch",
    "transformers",
    "transformer_lens",
    "transformers_modules",
    "accelerate",
    "peft",
    "bitsandbytes",
    "contextlib",
    "functools",
    "typing_extensions",
    "huggingface_hub",
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CALLABLES = (FunctionType, MethodType, functools.partial)
_muting = threading.RLock()  # global hooks belong to every model


class Hook(NamedTuple):
    """A function that can be taken off its module, and put on another."""

    place: str
    module: nn.Module | None  # None for a global hook
    side: int | None  # 0 runs before the module, 1 after it, and None is its forward
    key: Any
    function: Callable[..., Any]


class UserCode(NamedTuple):
    hooks: list[Hook]
    patches: list[str]  # where the rest is, which cannot be taken off

    @property
    def places(self) -> list[str]:
        return list(dict.fromkeys([*(hook.place for hook in self.hooks), *self.patches]))


def find_user_code(modules: Mapping[nn.Module, str]) -> UserCode:
    """`modules` maps each to its name."""
    libraries = _library_folders(tuple(name for name in _LIBRARIES if name in sys.modules))
    hooks = [
        Hook("every module", None, i, *item) for i, table in enumerate(hook_tables(None)) for item in table.items()
    ]
    patches = []
    for module, name in modules.items():
        attributes, tables = vars(module), hook_tables(module)
        if tables[0] or tables[1]:
            hooks += _hooks_on(module, name, tables, libraries)
        if "fwd_hooks" in attributes:  # a hook point, of which a bridge has hundreds
            continue
        for key in attributes.keys() - MODULE_ATTRIBUTES:
            value = attributes[key]
            if key == "forward" and not _is_own_forward(module, value, libraries):
                hooks.append(Hook(f"{_shown(name)}.forward", module, None, key, value))
            elif key != "forward" and isinstance(value, _CALLABLES) and not _comes_from(value, libraries):
                patches.append(f"{_shown(name)}.{key}")
    return UserCode(hooks, sorted([*patches, *_patched_definitions(set(map(type, modules)), libraries)]))


@functools.cache
def _library_folders(names: tuple[str, ...]) -> tuple[str, ...]:
    found = ["<frozen"]
    for library in map(sys.modules.__getitem__, names):
        found += [folder + os.sep for folder in getattr(library, "__path__", ())] or [str(library.__file__)]
    return tuple(found)


def _shown(name: str) -> str:
    return shown_name(name) or "model"


def _hooks_on(module: nn.Module, name: str, tables: Iterable[Any], libraries: tuple[str, ...]) -> Iterator[Hook]:
    # On a hook point, TransformerLens wraps each hook in code of its own. It plants a few permanent ones too.
    handles = {handle.hook.id: handle for handle in vars(module).get("fwd_hooks", ())}
    for side, table in enumerate(tables):
        for key, function in list(table.items()):
            handle = handles.get(key)
            if handle is not None and not (handle.is_permanent and _comes_from(handle.user_hook, libraries)):
                yield Hook(str(module.name), module, side, key, function)
            elif not _comes_from(function, libraries):
                yield Hook(_shown(name), module, side, key, function)


def _is_own_forward(module: nn.Module, forward: Any, libraries: tuple[str, ...]) -> bool:
    """Libraries wrap a module's forward to compile it, to move its inputs, or to give it hook points."""
    if uncompiled(module) is not module:
        return _comes_from(forward, libraries)
    inner = inspect.unwrap(forward, stop=inspect.ismethod)
    if inspect.ismethod(inner) or inspect.isfunction(inner):
        is_local = "<locals>" in inner.__qualname__
        return (is_local or getattr(inner, "__self__", None) is module) and _comes_from(forward, libraries)
    return isinstance(inner, nn.Module) and inner is not forward and _comes_from(forward, libraries)


def _comes_from(function: Any, folders: tuple[str, ...]) -> bool:
    """By where its code lies, and that of all that it wraps: `functools.wraps` can give it any name."""
    if isinstance(function, functools.partial):
        given = [each for each in (*function.args, *function.keywords.values()) if isinstance(each, _CALLABLES)]
        return all(_comes_from(each, folders) for each in (function.func, *given))
    if isinstance(function, MethodType):
        return _comes_from(function.__func__, folders)
    if inspect.isbuiltin(function):
        return True
    if not isinstance(function, FunctionType):
        call = inspect.getattr_static(
            type(function), "forward" if isinstance(function, nn.Module) else "__call__", None
        )
        return isinstance(call, FunctionType) and _comes_from(call, folders)
    wrapped = vars(function).get("__wrapped__")
    return function.__code__.co_filename.startswith(folders) and (wrapped is None or _comes_from(wrapped, folders))


def _patched_definitions(classes: Iterable[type], libraries: tuple[str, ...]) -> Iterator[str]:
    """Methods that the caller has written or replaced, and functions replaced in the files that define a model."""
    files = set()
    for kind in {base for each in classes for base in each.__mro__[:2]} - {nn.Module, object}:
        file = sys.modules.get(kind.__module__)
        is_theirs = str(getattr(file, "__file__", "")).startswith(libraries)
        if file and is_theirs and ".modeling_" in file.__name__:
            files.add(file)
        for name, value in vars(kind).items():
            matters = isinstance(value, FunctionType) and name != "__init__"
            if matters and not _comes_from(value, libraries) and (is_theirs or hasattr(super(kind, kind), name)):
                yield f"{kind.__name__}.{name}"
    for file in files:
        for name, value in vars(file).items():
            if isinstance(value, _CALLABLES) and not _comes_from(value, (*libraries, *_INSTALLED)):
                yield f"{file.__name__.rpartition('.')[2]}.{name}"


@contextlib.contextmanager
def muted(hooks: Sequence[Hook]) -> Iterator[None]:
    """The caller's hooks are written for the caller's prompts, not for our checks. Other threads still get them."""
    thread = threading.current_thread()
    swapped: list[tuple[Any, Hook, Any]] = []

    def unless_here(hook: Hook) -> Callable[..., Any]:
        module: Any = hook.module
        instead = MethodType(type(module).forward, module) if hook.side is None else None

        def call(*args: Any, **kwargs: Any) -> Any:
            function = instead if threading.current_thread() is thread and swapped else hook.function
            return function and function(*args, **kwargs)

        return call

    with _muting if hooks else contextlib.nullcontext():
        try:
            for hook in hooks:
                table = vars(hook.module) if hook.side is None else hook_tables(hook.module)[hook.side]
                if table.get(hook.key) is hook.function:
                    swapped.append((table, hook, unless_here(hook)))
                    table[hook.key] = swapped[-1][2]
            yield
        finally:
            while swapped:
                table, hook, stand_in = swapped.pop()
                if table.get(hook.key) is stand_in:
                    table[hook.key] = hook.function


@contextlib.contextmanager
def lent(hooks: Sequence[Hook], twins: Mapping[int, nn.Module]) -> Iterator[None]:
    """The caller's hooks on our copies of their modules. Each is still shown the module that it was put on."""
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            twin, function = twins.get(id(hook.module)), hook.function
            if hook.module is None or twin is None:
                continue
            if hook.side is None:
                is_bound = isinstance(function, MethodType) and function.__self__ is hook.module
                bound = MethodType(function.__func__, twin) if is_bound else function  # type: ignore[attr-defined]
                stack.enter_context(forwards_replaced({twin: bound}))
            else:
                register = twin.register_forward_hook if hook.side else twin.register_forward_pre_hook
                call = functools.partial(_on_original, function, hook.module)
                stack.enter_context(register(call, with_kwargs=takes_keywords(hook.module, hook.key)))
        yield


def _on_original(function: Callable[..., Any], original: nn.Module, twin: nn.Module, *rest: Any) -> Any:
    return function(original, *rest)


@contextlib.contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, old in before.items():
            if old is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = old
