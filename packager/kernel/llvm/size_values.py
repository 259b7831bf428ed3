"""Computes ranged sizes once, at a function's entry, from the list of the dimensions' sizes."""

from __future__ import annotations

from packager.ir import sizes
from packager.ir.sizes import Atom, Dim, Dimension

_LIST = "%sizes"


class SizeWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Atom | int, str] = {}

    def prologue(self, pointer: str, pointer_type: str = "ptr") -> list[str]:
        """The instructions, given where the list is."""
        first = f"  {_LIST} = getelementptr i64, {pointer_type} {pointer}, i64 0"
        return [first, *(line.replace("ptr %", f"{pointer_type} %") for line in self.lines)]

    def name(self, size: int) -> str:
        """An i64."""
        if not isinstance(size, Dim):
            return str(size)
        if size not in self._names:
            total = "0"
            for monomial, coefficient in size.terms.items():
                term = str(coefficient)
                for atom in monomial:
                    term = self._assign(f"mul i64 {self._atom(atom)}, {term}")
                total = self._assign(f"add i64 {term}, {total}")
            self._names[size] = total
        return self._names[size]

    def _assign(self, instruction: str) -> str:
        name = f"%size{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            self._names[atom] = self._computed(atom)
        return self._names[atom]

    def _computed(self, atom: Atom) -> str:
        if isinstance(atom, Dimension):
            address = self._assign(f"getelementptr i64, ptr {_LIST}, i64 {atom.index}")
            return self._assign(f"load i64, ptr {address}, align 8")
        left, right = atom.operands
        a, b = self.name(left), self.name(right)
        if atom.op in ("min", "max"):
            return self._extreme("slt" if atom.op == "min" else "sgt", a, b)
        if sizes.lower(right) < 1:
            b = self._extreme("sgt", b, "1")
        if sizes.lower(left) >= 0:
            return self._assign(f"{'udiv' if atom.op == '//' else 'urem'} i64 {a}, {b}")
        # For negative x, floor(x / n) is ~(~x / n).
        sign = self._assign(f"ashr i64 {a}, 63")
        flipped = self._assign(f"udiv i64 {self._assign(f'xor i64 {a}, {sign}')}, {b}")
        quotient = self._assign(f"xor i64 {flipped}, {sign}")
        if atom.op == "//":
            return quotient
        return self._assign(f"sub i64 {a}, {self._assign(f'mul i64 {quotient}, {b}')}")

    def _extreme(self, predicate: str, a: str, b: str) -> str:
        wins = self._assign(f"icmp {predicate} i64 {a}, {b}")
        return self._assign(f"select i1 {wins}, i64 {a}, i64 {b}")
