"""Generates attributes and filters, each filter with a plain Python test of a `RunInfo`."""

import operator
from datetime import UTC, datetime, timedelta, timezone

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
STRINGS = [
    "",
    "a",
    "ab",
    "a\0",
    "a\0b",
    "a\1",
    "a:b",
    "é",
    "\U0010ffff",
    "'; DROP --",
    "2030-01-01",
]
NUMBERS = [-(2**63), -1.5, -1, -0.0, 0, 1e-300, 1, 1.0, 2**53, 2**53 + 1, 2.0**53, 2**63 - 1, 1e300]
TIMES = [NOON, NOON + timedelta(microseconds=1), NOON.astimezone(timezone(timedelta(hours=9)))]
TIMES += [datetime(1, 1, 2, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=UTC)]
ID_PARTS = ["a", "ab", "b", "é", "%", "_", "*", "0", "00", "{x}"]
OPERATORS = {"==": operator.eq, "<": operator.lt, "<=": operator.le}
OPERATORS |= {">": operator.gt, ">=": operator.ge}
MIRRORED_OPERATORS = {"==": "==", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


def generate_value(random, name):
    if name == "amount":
        return random.randrange(1_000)
    return random.choice(random.choice([STRINGS, NUMBERS, TIMES, [True, False]]))


def generate_attributes(random):
    probabilities = {"amount": 0.9, "mixed": 0.7, "größe": 0.05}
    names = [name for name, probability in probabilities.items() if random.random() < probability]
    return {name: generate_value(random, name) for name in names}


def generate_id_part(random, max_count):
    return "".join(random.choices(ID_PARTS, k=random.randint(1, max_count)))


def compare(value, symbol, literal):
    if isinstance(value, datetime) and isinstance(literal, str) and literal[:4].isdigit():
        literal = datetime.fromisoformat(literal)
        literal = literal if literal.tzinfo else literal.replace(tzinfo=UTC)
    types = {type(value), type(literal)}
    return (len(types) == 1 or types == {int, float}) and OPERATORS[symbol](value, literal)


def generate_literal(random, name):
    value = generate_value(random, name)
    return value.isoformat() if isinstance(value, datetime) else value


def generate_comparison(random, name):
    """Returns the text, and the test of an attribute's value."""
    first, second = generate_literal(random, name), generate_literal(random, name)
    symbol = random.choice(sorted(OPERATORS))
    literals = [generate_literal(random, name) for _ in range(random.randrange(4))]
    if name == "amount":
        second = first + random.choice([0, 3, 300])

    def is_listed(value):
        return any(compare(value, "==", literal) for literal in literals)

    return random.choice(
        [
            (f"{name} {symbol} {first!r}", lambda value: compare(value, symbol, first)),
            (
                f"{first!r} {MIRRORED_OPERATORS[symbol]} {name}",
                lambda value: compare(value, symbol, first),
            ),
            (f"{name} != {first!r}", lambda value: not compare(value, "==", first)),
            (f"{name} in {literals!r}", is_listed),
            (f"{name} not in {literals!r}", lambda value: not is_listed(value)),
            (
                f"{first!r} <= {name} < {second!r}",
                lambda value: compare(value, ">=", first) and compare(value, "<", second),
            ),
        ]
    )


def generate_expression(random, depth=2):
    if depth == 0 or random.random() < 0.4:
        name = random.choice(["amount", "amount", "mixed", "mixed", "größe"])
        text, test = generate_comparison(random, name)
        return text, lambda run: name in run.attributes and test(run.attributes[name])
    word, combine = random.choice([("and", all), ("or", any)])
    operands = [generate_expression(random, depth - 1) for _ in range(random.randint(2, 3))]
    text = f" {word} ".join(f"({text})" for text, _ in operands)
    return text, lambda run: combine(test(run) for _, test in operands)


def generate_filters(random, runs):
    """Returns a client's filters, and those of `runs` that match them."""
    where, test_where = generate_expression(random)
    prefix, substring = generate_id_part(random, 2), generate_id_part(random, 1)
    statuses = random.sample(["running", "completed", "failed", "continued"], 2)
    since, until = sorted(run.started for run in random.choices(runs, k=2))
    candidates = [
        (0.8, "where", where, test_where),
        (0.25, "id_prefix", prefix, lambda run: run.id.startswith(prefix)),
        (0.2, "id_contains", substring, lambda run: substring in run.id),
        (0.3, "status", statuses, lambda run: run.status in statuses),
        (0.1, "tags", ["some"], lambda run: "some" in run.tags),
        (0.1, "since", since, lambda run: run.started >= since),
        (0.1, "until", until, lambda run: run.started < until),
    ]
    selected = [item[1:] for item in candidates if random.random() < item[0]]
    filters = {name: value for name, value, _ in selected}
    runs = runs if "status" in filters else [run for run in runs if run.status != "continued"]
    return filters, [run for run in runs if all(test(run) for _, _, test in selected)]
