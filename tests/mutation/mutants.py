"""Makes the mutants of a package: each is one of its functions with one small change."""

from __future__ import annotations

import ast
import copy
import importlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

_OTHER_OPERATOR: dict[type, list[type]] = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div],
    ast.Div: [ast.Mult],
    ast.Pow: [ast.Mult],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
    ast.Lt: [ast.LtE, ast.GtE],
    ast.LtE: [ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.LtE],
    ast.GtE: [ast.Gt, ast.Lt],
}
_OTHER_FUNCTION = {"min": "max", "max": "min", "any": "all", "all": "any"}


@dataclass
class Mutant:
    name: str  # it stays the same while its own line does
    path: str
    line: int
    module: str
    owner: str | None  # the class of a method
    function: ast.FunctionDef  # as it is in the source
    place: int  # of the node to change, in `ast.walk`
    replacement: ast.AST

    def plant(self) -> None:
        """Change the function in this process, wherever it has been imported."""
        function = copy.deepcopy(self.function)
        target = list(ast.walk(function))[self.place]
        function.body = [_Replace(target, self.replacement).visit(statement) for statement in function.body]
        tree = ast.fix_missing_locations(ast.Module([function], type_ignores=[]))
        compiled = compile(tree, self.path, "exec").co_consts
        scope = importlib.import_module(self.module)
        live = vars(getattr(scope, self.owner) if self.owner else scope)[function.name]
        if hasattr(live, "cache_clear"):  # under `lru_cache`, which holds the answers of the unchanged function
            live.cache_clear()
            live = live.__wrapped__
        live = getattr(live, "fget", None) or getattr(live, "__func__", live)
        live.__code__ = next(code for code in compiled if isinstance(code, CodeType) and code.co_name == function.name)


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old = old
        self._new = new

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(self._new, node) if node is self._old else self.generic_visit(node)


def of_package(package: Path) -> Iterator[Mutant]:
    """`package` is a folder or one file, relative to the project's root."""
    for path in sorted(package.rglob("*.py")) if package.is_dir() else [package]:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                yield from _of_function(path, None, node)
            elif isinstance(node, ast.ClassDef):
                for method in node.body:
                    if isinstance(method, ast.FunctionDef):
                        yield from _of_function(path, node.name, method)


def _of_function(path: Path, owner: str | None, function: ast.FunctionDef) -> Iterator[Mutant]:
    module = ".".join(path.with_suffix("").parts)
    statements = [each for each in function.body if not isinstance(each, ast.Assert)]
    inside = {node for statement in statements for node in ast.walk(statement)}
    seen: Counter[str] = Counter()
    for place, node in enumerate(ast.walk(function)):
        for replacement in _changes(node) if node in inside else ():
            name = f"{path.name} {function.name}: {_first_line(node)}  ->  {_first_line(replacement)}"
            seen[name] += 1
            if seen[name] > 1:
                name += f"  ({seen[name]})"
            yield Mutant(
                name=name,
                path=str(path.resolve()),
                line=node.lineno,
                module=module,
                owner=owner,
                function=function,
                place=place,
                replacement=replacement,
            )


def _changes(node: Any) -> Iterator[ast.AST]:
    """Yield what may take this node's place."""
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        for operator in _OTHER_OPERATOR[type(node.ops[0])]:
            yield _with(node, ops=[operator()])
    elif isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign):
        for operator in _OTHER_OPERATOR.get(type(node.op), []):
            yield _with(node, op=operator())
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(node.value + 1)
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in _OTHER_FUNCTION:
        yield _with(node, func=ast.Name(_OTHER_FUNCTION[node.func.id], ast.Load()))
    elif isinstance(node, ast.If | ast.IfExp):
        yield _with(node, test=ast.Constant(True))
        yield _with(node, test=ast.Constant(False))

    if isinstance(node, ast.BoolOp):  # forget one condition
        for forgotten in node.values:
            rest = [value for value in node.values if value is not forgotten]
            yield _with(node, values=rest) if len(rest) > 1 else rest[0]
    elif _has_only_an_effect(node):
        yield ast.Pass()


def _has_only_an_effect(node: ast.AST) -> bool:
    """True for a statement without which the function would still run."""
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], ast.Name | ast.Tuple)
    return isinstance(node, ast.AugAssign | ast.Delete) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    )


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _first_line(node: ast.AST) -> str:
    return ast.unparse(node).partition("\n")[0]
