"""`@frozen`: a frozen dataclass that is quick to define.

`dataclass` compiles six methods for each class, which was a quarter of a launch's cost, on the controller and on every
node. These classes share theirs.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options):
        return lambda function: function


class _Signature:
    """For `help` and `inspect`, worked out only when they ask."""

    def __get__(self, instance: object, kind: Any) -> inspect.Signature:
        fields = [(each.name, each.type, copy.copy(each)) for each in dataclasses.fields(kind)]
        return inspect.signature(dataclasses.make_dataclass(kind.__name__, fields))


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: type[T]) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` works one out
    made: Any = dataclasses.dataclass(init=False, repr=False, eq=False)(kind)
    fields: tuple[Any, ...] = dataclasses.fields(made)
    names, compared = [each.name for each in fields], [each.name for each in fields if each.compare]
    blank, every = {each.name: each.default for each in fields}, set(names)
    without_default = [each for each in fields if each.default is dataclasses.MISSING]

    def __init__(self: Any, /, *values: Any, **named: Any) -> None:
        own = self.__dict__
        own.update(blank)
        own.update(zip(names, values))
        own.update(named)
        if len(own) != len(every) or len(values) > len(every):
            raise TypeError(f"{kind.__name__} has only the fields {', '.join(names)}")
        for each in without_default:
            if own[each.name] is dataclasses.MISSING:
                if each.default_factory is dataclasses.MISSING:
                    raise TypeError(f"{kind.__name__} needs {each.name}")
                own[each.name] = each.default_factory()

    def key(self: Any) -> tuple[Any, ...]:
        return tuple(map(self.__dict__.__getitem__, compared))

    def refuse(self: Any, name: str, value: object = None) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    methods = {
        "__init__": __init__,
        "__eq__": lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": lambda self: "{}({})".format(
            kind.__name__, ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        ),
        "__setattr__": refuse,
        "__delattr__": refuse,
    }
    for name, method in {**methods, "__signature__": _Signature()}.items():
        setattr(kind, name, method)
    for flag in ("init", "repr", "eq", "frozen"):
        setattr(made.__dataclass_params__, flag, True)
    return kind


def changed(value: T, **changes: Any) -> T:
    """As `dataclasses.replace`, many times as fast, for a class with no `cached_property`."""
    new = object.__new__(type(value))
    vars(new).update(vars(value), **changes)
    return new
