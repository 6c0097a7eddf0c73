"""Replaces attributes of other packages, all or none, and puts them back.

A patch is declared by `around` or `replacing`, on the function that does its work.
The first paragraph of that function's docstring is the reason for it. Declaring
changes nothing: `_install` takes the table of each part, and installs it.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import pkgutil
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_tfdata_patch._tracebacks import hide_own_frames

Function = Callable[..., Any]
Replacer = Callable[..., Any]
Decorator = Callable[[Function], Function]
Names = str | tuple[str, ...]
Test = Callable[[], bool]

_ABSENT: Any = object()


class MissingTargetError(Exception):
    """Something that a patch relies on is absent, or has another form."""


@dataclasses.dataclass(frozen=True)
class Patch:
    """One replacement, where it goes, and why.

    Attributes:
        owner: `"module"` or `"module:Class"`, or several of them.
        attribute: The name to replace on each owner, or several of them.
        replace: Makes the new value from the old one.
        reason: What goes wrong without this patch.
        also: More pairs of an owner and an attribute, with the same job.
        while_tracing: Keep it in place only while some thread is in a
            TensorFlow trace or scope, so that it costs nothing otherwise.
        in_place: Replace the function's code, not its name. This reaches
            callers that imported the function by value.
        adds: The attribute is new, and `replace` is given `None`.
        by_name: `replace` is given the attribute's name too.
        replaces: The new function does not call Keras's. It is installed only if
            Keras's code is one that it was written against.
        needed: False where this backend or Keras release can do without it.
    """

    owner: Names
    attribute: Names
    replace: Replacer
    reason: str
    also: tuple[tuple[str, str], ...] = ()
    while_tracing: bool = False
    in_place: bool = False
    adds: bool = False
    by_name: bool = False
    replaces: bool = False
    needed: bool = True

    @property
    def targets(self) -> list[tuple[str, str]]:
        """Each owner with each attribute."""
        both = ((x,) if isinstance(x, str) else x for x in (self.owner, self.attribute))
        owners, attributes = both
        return [*itertools.product(owners, attributes), *self.also]

    @property
    def name(self) -> str:
        """The first target without its module, such as `Layer.__call__`."""
        owner, attribute = self.targets[0]
        return f"{owner.replace(':', '.').rpartition('.')[2]}.{attribute}"

    def resolve(self) -> Any:
        """Returns what the first target is now."""
        owner, attribute = self.targets[0]
        return resolve(f"{owner}{'.' if ':' in owner else ':'}{attribute}")


#: All patches that have been declared, and the module of each.
declared: list[tuple[str, Patch]] = []


def reason_of(function: Function) -> str:
    """Returns the first paragraph of the docstring of `function`, as one line."""
    return (inspect.getdoc(function) or "").partition("\n\n")[0].replace("\n", " ")


def replacing(owner: Names, attribute: Names, **options: Any) -> Decorator:
    """Declares a `Patch`, with `options`, whose `replace` is the function under it.

    That function takes the old value and returns the new one. Use it to replace a
    property, a class or a table, and on native hot paths, where `around` is too slow.
    """

    def declare(replace: Replacer) -> Replacer:
        patch = Patch(owner, attribute, replace, reason_of(replace), **options)
        declared.append((replace.__module__, patch))
        return replace

    return declare


def around(
    owner: Names, attribute: Names, when: Test | None = None, **options: Any
) -> Decorator:
    """Declares a `Patch` that calls `wrapper(original, *args, **kwargs)`.

    With `when`, it is in place only while a thread traces, and the original runs alone
    unless `when()` is true.
    """

    def declare(wrapper: Function) -> Function:
        replace = wrapping(only(when, wrapper) if when else wrapper)
        replacing(owner, attribute, **{"while_tracing": bool(when)} | options)(replace)
        return wrapper

    return declare


def only(when: Test, wrapper: Function) -> Function:
    """Returns `wrapper`, changed to call just the original unless `when()` is true."""

    @functools.wraps(wrapper)
    def guarded(original: Function, /, *args: Any, **kw: Any) -> Any:
        return wrapper(original, *args, **kw) if when() else original(*args, **kw)

    return guarded


def wrapping(wrapper: Function) -> Replacer:
    """Makes a `Patch.replace` from `wrapper(original, *args, **kwargs)`."""
    # The first two are `original` and `self`, which are never given by name.
    named = [
        parameter.name
        for parameter in list(inspect.signature(wrapper).parameters.values())[2:]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]

    def replace(original: Function) -> Function:
        for name in set(named) - set(inspect.signature(original).parameters):
            raise MissingTargetError(f"it has no parameter `{name}`")

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except Exception as error:
                hide_own_frames(error)
                raise

        is_constructor = getattr(original, "__name__", "") == "__init__"
        if is_constructor and not hasattr(original, "__wrapped__"):
            # Keras reads it with `getfullargspec`, which ignores `functools.wraps`.
            vars(replacement)["__signature__"] = inspect.signature(original)
        return replacement

    replace.__module__, replace.__doc__ = wrapper.__module__, wrapper.__doc__
    return replace


def resolve(target: str) -> Any:
    """Imports `"module"` or `"module:name.attribute"`."""
    try:
        return pkgutil.resolve_name(target if ":" in target else f"{target}:")
    except (ImportError, AttributeError) as error:
        raise MissingTargetError(f"`{target}` is missing ({error})") from error


class _Thread(threading.local):
    is_tracing = False


def _gate(
    *args: Any, _old: Function, _new: Function, _thread: _Thread, **kwargs: Any
) -> Any:
    return (_new if _thread.is_tracing else _old)(*args, **kwargs)


def _gated(old: Any, new: Any, thread: _Thread) -> Any:
    """Returns a function that is `new` on a thread that traces, and else `old`."""
    if isinstance(old, property) and isinstance(new, property):
        return new.getter(_gated(old.fget, new.fget, thread))
    if not (inspect.isfunction(old) and inspect.isfunction(new)):
        return new
    # A code object of its own, since compilers keep their work by code object.
    code = _gate.__code__.replace(co_name=old.__name__, co_qualname=old.__qualname__)
    gate = types.FunctionType(code, globals())
    gate.__kwdefaults__ = {"_old": old, "_new": new, "_thread": thread}
    return functools.update_wrapper(gate, old)


class _AttributeChange:
    """A patch of one attribute of one object."""

    def __init__(self, patch: Patch, owner: Any, attribute: str) -> None:
        self._patch, self._owner, self._attribute = patch, owner, attribute
        self._old = self._new = _ABSENT
        self._is_kept = False
        self._prepare()

    def _current(self) -> Any:
        if self._attribute == "__class__":
            return type(self._owner)
        return inspect.getattr_static(self._owner, self._attribute, _ABSENT)

    def _prepare(self) -> None:
        current = self._current()
        if current is _ABSENT and not self._patch.adds:
            raise MissingTargetError("it is missing")
        if self._new is _ABSENT or current is not self._old:
            old = None if current is _ABSENT else current
            name = (self._attribute,) if self._patch.by_name else ()
            self._new = self._patch.replace(old, *name)
            self._old = current

    def apply(self) -> None:
        if self._patch.replaces and self._current() is not self._old:
            return  # Someone has put in code of their own, which we would overrule.
        self._prepare()  # Someone else may have patched it since the last time.
        name = self._attribute
        self._was_own = name == "__class__" or name in vars(self._owner)
        setattr(self._owner, name, self._new)

    def keep(self, thread: _Thread) -> None:
        if self._current() is self._new:
            setattr(self._owner, self._attribute, _gated(self._old, self._new, thread))
        self._is_kept = True

    def undo(self) -> None:
        if self._is_kept:
            return
        if self._current() is not self._new:
            return  # Someone has wrapped ours; removing it would remove theirs.
        if self._was_own:
            setattr(self._owner, self._attribute, self._old)
        else:
            delattr(self._owner, self._attribute)


def _trampoline(*args: Any, _replacement: Function, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


class _CodeChange:
    """A patch of one function object, under all of its names."""

    def __init__(self, patch: Patch, owner: Any, attribute: str) -> None:
        function = getattr(owner, attribute, None)
        if not inspect.isfunction(function):
            raise MissingTargetError("it is missing, or not a plain function")
        if function.__closure__:
            raise MissingTargetError("it has a closure")
        self._function = function
        self._original = types.FunctionType(
            function.__code__, function.__globals__, argdefs=function.__defaults__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__
        self._new = patch.replace(self._original)
        self._is_kept = False

    def apply(self) -> None:
        # In this order, a call from another thread works at every step.
        defaults = self._original.__kwdefaults__ or {}
        self._function.__kwdefaults__ = {**defaults, "_replacement": self._new}
        self._function.__code__ = _trampoline.__code__
        self._function.__wrapped__ = self._original  # type: ignore[attr-defined]

    def keep(self, thread: _Thread) -> None:
        gate = _gated(self._original, self._new, thread)
        defaults = self._function.__kwdefaults__ or {}
        self._function.__kwdefaults__ = {**defaults, **gate.__kwdefaults__}
        self._function.__code__ = gate.__code__
        self._is_kept = True

    def undo(self) -> None:
        if self._is_kept:
            return
        vars(self._function).pop("__wrapped__", None)
        self._function.__code__ = self._original.__code__
        self._function.__kwdefaults__ = self._original.__kwdefaults__


_Change = _AttributeChange | _CodeChange


def _prepare(patch: Patch) -> Iterator[tuple[_Change, tuple[str, str]]]:
    change = _CodeChange if patch.in_place else _AttributeChange
    for name, attribute in patch.targets:
        owner = resolve(name)
        try:
            yield change(patch, owner, attribute), (name, attribute)
        except MissingTargetError as error:
            raise MissingTargetError(
                f"`{name}.{attribute}` cannot be patched: {error}"
            ) from None


def _apply(changes: Iterable[_Change]) -> contextlib.ExitStack:
    """Applies all changes or none. Closing the result undoes them."""
    with contextlib.ExitStack() as applied:
        for change in changes:
            change.apply()
            applied.callback(change.undo)
        return applied.pop_all()


class Installation:
    """The patches that are in force."""

    def __init__(self) -> None:
        self.patches: tuple[Patch, ...] = ()
        self._lock = threading.RLock()
        self._temporary: dict[_Change, tuple[str, str]] = {}
        self._thread = _Thread()
        self._applied = contextlib.ExitStack()
        self._tracers = 0

    def install(self, table: Iterable[Patch]) -> None:
        """Installs more patches. On any error, nothing has been changed."""
        with self._lock:
            patches = tuple(patch for patch in table if patch.needed)
            permanent: dict[_Change, tuple[str, str]] = {}
            temporary: dict[_Change, tuple[str, str]] = {}
            for patch in patches:
                changes = temporary if patch.while_tracing else permanent
                changes.update(_prepare(patch))
            _apply(temporary).close()  # Fail now, not in the first trace.
            _apply(permanent)
            self.patches += patches
            self._temporary |= temporary

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Keeps the `while_tracing` patches in place. Threads may overlap."""
        with self._lock:
            if not self._tracers:
                self._applied = _apply(self._temporary)
            self._tracers += 1
        was_tracing, self._thread.is_tracing = self._thread.is_tracing, True
        try:
            yield
        finally:
            self._thread.is_tracing = was_tracing
            with self._lock:
                self._tracers -= 1
                if not self._tracers:
                    self._applied.close()

    def keep(self, wanted: Callable[[str, str], bool]) -> None:
        """Leaves the `while_tracing` patches of the `wanted` targets in for good."""
        with self._lock:
            changes = [s for s, target in self._temporary.items() if wanted(*target)]
            with self.tracing() if changes else contextlib.nullcontext():
                for change in changes:
                    change.keep(self._thread)
                    del self._temporary[change]


installation = Installation()
