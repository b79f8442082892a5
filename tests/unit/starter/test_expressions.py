import pytest

from perdure import InvalidExpression
from perdure.starter.visibility.expressions import parse_expression


def nest_junctions(depth):
    return "(a == 1 and " * depth + "a == 1" + ")" * depth


@pytest.mark.parametrize(
    ("text", "remainder", "message"),
    [
        ("amount > > 1", "> 1", "invalid syntax"),
        ("  name == 'é' and amount = 1", "= 1", "expected == instead of ="),
        ("amount == == 1", "== 1", "invalid syntax"),
        ("amount >", "", "invalid syntax"),
        ("", "", "invalid syntax"),
        ("name == 'c-42", "'c-42", "unterminated string"),
        ("name == 'é' and is_paid", "is_paid", "expected a comparison"),
        ("(name == 'é' and\n  is_paid == true)", "true)", "expected a quoted string"),
        ("not amount > 1", "not amount > 1", "expected a comparison"),
        ("a == __import__('os').getpid()", "__import__('os').getpid()", "expected a quoted string"),
        ("order.total > 1", "order.total > 1", "expected an attribute's name"),
        ("1 < 2", "1 < 2", "expected an attribute's name"),
        ("'c' in name", "'c' in name", "expected an attribute's name"),
        ("name in 'abc'", "'abc'", "expected a list"),
        ("name is True", "True", "expected == or !="),
        ("name == None", "None", "expected a quoted string"),
        ("a in [1, 1e999]", "1e999]", "must be a finite number"),
        (f"a == {2**63}", f"{2**63}", "must fit in a signed 64-bit integer"),
        ("a == '\\ud800'", "'\\ud800'", "must be valid Unicode"),
        ("a == '\0'", "\0'", "invalid character"),
    ],
)
def test_an_error_points_at_its_position(text, remainder, message):
    with pytest.raises(InvalidExpression, match=message) as caught:
        parse_expression(text)
    assert text[caught.value.position :] == remainder
    assert f"at position {caught.value.position} " in str(caught.value)


@pytest.mark.parametrize(
    ("build_text", "limit", "message"),
    [
        (lambda length: "a == 1".ljust(length), 8_192, "at most 8,192 characters"),
        (lambda count: f"a in {[*range(count)]}", 256, "at most 256 values"),
        (lambda count: " or ".join(["a == 1"] * count), 256, "at most 256 values"),
        (nest_junctions, 16, "at most 16 levels"),
    ],
    ids=["length", "list", "comparisons", "depth"],
)
def test_each_limit_is_exact(build_text, limit, message):
    parse_expression(build_text(limit))
    with pytest.raises(InvalidExpression, match=message):
        parse_expression(build_text(limit + 1))


@pytest.mark.parametrize("text", ["(" * 4_000 + ")" * 4_000, "a == " + "-" * 8_000 + "1"], ids=len)
def test_nesting_beyond_pythons_own_limits_is_an_invalid_expression(text):
    with pytest.raises(InvalidExpression):
        parse_expression(text)
