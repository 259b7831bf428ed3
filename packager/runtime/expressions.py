"""Sizes as text, such as `(height + 1) // 2`: in graph.json, and in exporters' dimension names."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

Symbols: TypeAlias = Mapping[str, Any]
_LONGEST = 1 << 16  # characters
_OPERATORS: Mapping[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": min, "max": max}


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Callable[[Symbols], Any]:
    """A function of the symbols' values, which may also replace `min` and `max`.

    Raises ValueError for any other text. The function raises KeyError for an unknown symbol.
    """
    try:
        if len(text) <= _LONGEST:
            return _function(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        pass
    raise ValueError(f"not a size: {text[:80]!r}")


def symbols_in(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", text)) - _FUNCTIONS.keys()


def _function(node: ast.expr) -> Callable[[Symbols], Any]:
    match node:
        case ast.Constant(int(number)):
            return lambda _: number
        case ast.Name(symbol):
            return operator.itemgetter(symbol)
        case ast.UnaryOp(ast.USub(), operand):
            inner = _function(operand)
            return lambda symbols: -inner(symbols)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            apply, a, b = _OPERATORS[type(op)], _function(left), _function(right)
            return lambda symbols: apply(a(symbols), b(symbols))
        case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
            a, b = _function(left), _function(right)
            return lambda symbols: symbols.get(name, _FUNCTIONS[name])(a(symbols), b(symbols))
    raise SyntaxError
