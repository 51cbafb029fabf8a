"""Figures as the tables print them."""

MULTIPLES: dict[str, dict[str, float]] = {
    "seconds": {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1},
    "bytes": {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9},
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} µs"


def amount(value: float, unit: str) -> str:
    """`value` in the multiple of its unit that reads best, as in "1.5 ms"."""
    multiples = MULTIPLES.get(unit, {"" if unit == "unit" else unit: 1})
    fitting = [name for name, size in multiples.items() if abs(value) >= size]
    name = fitting[-1] if fitting else next(iter(multiples))
    return f"{figure(value / multiples[name])} {name}".strip()


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
