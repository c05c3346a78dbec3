"""Tables of figures, their targets, and their text."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

RELATIONS = {">=": operator.ge, "<=": operator.le}


@dataclass(frozen=True)
class Target:
    column: int
    relation: str
    bound: float

    def met_by(self, figure: float) -> bool:
        return bool(RELATIONS[self.relation](figure, self.bound))


@dataclass
class Row:
    name: str
    figures: Sequence[float | None]
    targets: Sequence[Target] = ()
    earlier: Sequence[int] = ()
    """The columns whose figures were kept from an earlier run."""


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[Row] = field(default_factory=list)

    def verdicts(self, row: Row) -> Iterator[tuple[bool, str]]:
        """For each target of `row` that has a figure: whether it is met, and its description."""
        for target in row.targets:
            if (figure := row.figures[target.column]) is not None:
                bound = f"{target.relation} {target.bound:g}"
                yield target.met_by(figure), f"{self.columns[target.column]} {bound}"

    def __str__(self) -> str:
        grid = [["", *self.columns]]
        for row in self.rows:
            cells = (rounded(x) + "*" * (i in row.earlier) for i, x in enumerate(row.figures))
            grid.append([row.name, *cells])
        first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
        lines = [
            name.ljust(first) + "".join(c.rjust(w + 3) for c, w in zip(rest, widths, strict=True))
            for name, *rest in grid
        ]
        for i, row in enumerate(self.rows, 1):
            verdicts = [f"{text}: {'met' if met else 'MISSED'}" for met, text in self.verdicts(row)]
            lines[i] += "   " * bool(verdicts) + "; ".join(verdicts)
        if any(row.earlier for row in self.rows):
            lines.append("* kept from an earlier run on this kind of card")
        return "\n".join([self.title, *lines])


def rounded(figure: float | None) -> str:
    if figure is None:
        return "-"
    if isinstance(figure, int) or abs(figure) >= 100:
        return f"{figure:,.0f}"
    return f"{figure:.{1 if abs(figure) >= 10 else 2}f}"
