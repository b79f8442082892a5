"""Parses a `where` expression into conditions on attributes. Nothing in it is evaluated.

Every comparison becomes a set of intervals of sort keys, so one representation serves both to
test a run and to scan an index.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise, product
from typing import NamedTuple, NoReturn

from perdure.shared.errors import InvalidExpression
from perdure.shared.protocol.attributes import encode_sort_key, to_stored_value

MAX_EXPRESSION_LENGTH = 8_192
MAX_EXPRESSION_VALUES = 256
MAX_EXPRESSION_DEPTH = 16  # of `and` and `or`
MAX_EXCERPT_LENGTH = 30
_MIRRORED_OPERATORS = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}


class Interval(NamedTuple):
    low: bytes  # inclusive
    high: bytes  # exclusive


@dataclass(frozen=True, slots=True)
class Comparison:
    """A run without the attribute `name` does not match."""

    name: str
    intervals: tuple[Interval, ...]  # disjoint and ascending

    @property
    def is_equality(self) -> bool:
        return all(high == _get_successor(low) for low, high in self.intervals)

    def matches(self, sort_keys: Mapping[str, bytes]) -> bool:
        key = sort_keys.get(self.name)
        return key is not None and any(low <= key < high for low, high in self.intervals)


@dataclass(frozen=True, slots=True)
class Junction:
    is_and: bool
    operands: tuple[Condition, ...]

    def matches(self, sort_keys: Mapping[str, bytes]) -> bool:
        return (all if self.is_and else any)(item.matches(sort_keys) for item in self.operands)


type Condition = Comparison | Junction


def parse_expression(text: str) -> Condition:
    if not isinstance(text, str):
        raise TypeError(f"where must be a string, got {type(text).__name__}")
    return _Parser(text).parse()


def list_conjuncts(condition: Condition) -> tuple[Condition, ...]:
    if isinstance(condition, Junction) and condition.is_and:
        return condition.operands
    return (condition,)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._source = text.lstrip()
        self._value_count = 0

    def parse(self) -> Condition:
        if len(self._text) > MAX_EXPRESSION_LENGTH:
            problem = f"expected at most {MAX_EXPRESSION_LENGTH:,} characters"
            self._fail_at(MAX_EXPRESSION_LENGTH, problem)
        for position, character in enumerate(self._text):
            if character == "\0" or "\ud800" <= character <= "\udfff":
                self._fail_at(position, f"invalid character {character!r}")
        try:
            tree = ast.parse(self._source, mode="eval")
        except SyntaxError as error:
            if not error.lineno or not error.offset:  # the expression ends too early
                self._fail_at(len(self._text), error.msg)
            position = self._get_line_start(error.lineno) + error.offset - 1
            is_assignment = re.match("=(?!=)", self._text[position:])
            self._fail_at(position, "expected == instead of =" if is_assignment else error.msg)
        except MemoryError, RecursionError:  # the parser's own stack limits
            self._fail_at(0, "the expression is nested too deeply")
        return self._parse_condition(tree.body, 1)

    def _parse_condition(self, node: ast.expr, depth: int) -> Condition:
        if isinstance(node, ast.Compare):
            pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
            return _join_conjuncts([self._parse_comparison(*pair, op) for pair, op in pairs])
        if not isinstance(node, ast.BoolOp):
            self._fail(node, "expected a comparison such as amount > 10 or is_paid == True")
        if depth > MAX_EXPRESSION_DEPTH:
            self._fail(node, f"expected at most {MAX_EXPRESSION_DEPTH} levels of `and` and `or`")
        operands = [self._parse_condition(value, depth + 1) for value in node.values]
        if isinstance(node.op, ast.And):
            return _join_conjuncts([item for nested in operands for item in list_conjuncts(nested)])
        return Junction(False, tuple(operands))

    def _parse_comparison(self, left: ast.expr, right: ast.expr, op: ast.cmpop) -> Comparison:
        operator: type[ast.cmpop] = type(op)
        if operator in (ast.Is, ast.IsNot):
            self._fail(right, "expected == or != instead of `is`")
        takes_list = operator in (ast.In, ast.NotIn)
        if isinstance(right, ast.Name) and not isinstance(left, ast.Name) and not takes_list:
            left, right, operator = right, left, _MIRRORED_OPERATORS.get(operator, operator)
        if not isinstance(left, ast.Name):
            self._fail(left, "expected an attribute's name")
        values = [right]
        if takes_list:
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                self._fail(right, "expected a list of values")
            values = right.elts
        self._value_count += max(1, len(values))
        if self._value_count > MAX_EXPRESSION_VALUES:
            self._fail(right, f"expected at most {MAX_EXPRESSION_VALUES} values in the expression")
        sort_keys = sorted({key for value in values for key in self._iter_sort_keys(value)})
        return Comparison(left.id, _build_intervals(operator, sort_keys))

    def _iter_sort_keys(self, node: ast.expr) -> Iterator[bytes]:
        """A string in ISO 8601 format is compared both with strings and with datetimes."""
        value: object
        match node:
            case ast.Constant(str() | int() | float() as value):
                pass
            case ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float() as number)):
                value = -number if isinstance(node.op, ast.USub) else +number
            case _:
                self._fail(node, "expected a quoted string, a number, True or False")
        try:
            yield encode_sort_key(to_stored_value("a value", value))
        except ValueError as error:
            self._fail(node, str(error))
        if isinstance(value, str):
            with suppress(ValueError, OverflowError):
                time = datetime.fromisoformat(value)
                yield encode_sort_key(to_stored_value("", time.replace(tzinfo=time.tzinfo or UTC)))

    def _get_line_start(self, line_number: int) -> int:
        """Splits bytes, because `str.splitlines` has more line breaks than Python's parser."""
        lines = self._source.encode().splitlines(keepends=True)[: line_number - 1]
        return len(self._text) - len(self._source) + len(b"".join(lines).decode())

    def _fail(self, node: ast.expr, problem: str) -> NoReturn:
        start = self._get_line_start(node.lineno)
        self._fail_at(start + len(self._text[start:].encode()[: node.col_offset].decode()), problem)

    def _fail_at(self, position: int, problem: str) -> NoReturn:
        excerpt = self._text[position : position + MAX_EXCERPT_LENGTH]
        location = f"at position {position} ({repr(excerpt) if excerpt else 'the end'})"
        raise InvalidExpression(f"invalid where {location}: {problem}", position) from None


def _get_successor(sort_key: bytes) -> bytes:
    return sort_key + b"\1"  # no sort key contains NUL


def _build_intervals(operator: type[ast.cmpop], sort_keys: list[bytes]) -> tuple[Interval, ...]:
    """An ordering matches only values of the same type, which a sort key's first byte names."""
    successors = list(map(_get_successor, sort_keys))
    if operator in (ast.Eq, ast.In):
        lows, highs = sort_keys, successors
    elif operator in (ast.NotEq, ast.NotIn):
        lows, highs = [b"\1", *successors], [*sort_keys, b"\xff"]
    elif operator in (ast.Lt, ast.LtE):
        lows, highs = (
            [key[:1] for key in sort_keys],
            sort_keys if operator is ast.Lt else successors,
        )
    else:
        lows = successors if operator is ast.Gt else sort_keys
        highs = [key[:1] + b"\xff" for key in sort_keys]
    return tuple(map(Interval, lows, highs, strict=True))


def _join_conjuncts(operands: list[Condition]) -> Condition:
    """Merges the comparisons of one attribute, so that a narrow range is a narrow scan."""
    comparisons: dict[str, Comparison] = {}
    for operand in operands:
        if isinstance(operand, Comparison):
            other = comparisons.get(operand.name)
            comparisons[operand.name] = _intersect(operand, other) if other else operand
    junctions = [item for item in operands if isinstance(item, Junction)]
    merged: tuple[Condition, ...] = (*comparisons.values(), *junctions)
    return merged[0] if len(merged) == 1 else Junction(True, merged)


def _intersect(first: Comparison, second: Comparison) -> Comparison:
    pairs = product(first.intervals, second.intervals)
    overlaps = (Interval(max(a.low, b.low), min(a.high, b.high)) for a, b in pairs)
    return Comparison(first.name, tuple(item for item in overlaps if item.low < item.high))
