"""Matches the row and column labels of pandas objects. Nothing else in the package reads them."""

from typing import Any, NamedTuple

from .arrays import ArrayLike

Names = list[Any] | None
"""The labels along one axis; `None` if there are none."""

BY_POSITION = "To take it by position, pass .to_numpy()."


class Labels(NamedTuple):
    """Of points, `(n, d)`."""

    rows: Names = None
    columns: Names = None


def labels_of(X: ArrayLike, one_point: bool = False) -> Labels:
    """A frame's index and columns. A series is one input at n points, or else `one_point`."""
    if not hasattr(X, "iloc"):
        return Labels()
    if X.ndim == 2:
        return Labels(list(X.index), list(X.columns))
    return Labels(columns=list(X.index)) if one_point else Labels(rows=list(X.index))


def output_name(values: ArrayLike) -> Any:
    """Of a series, or of a frame's only column; or else `None`."""
    if not hasattr(values, "iloc"):
        return None
    return values.name if values.ndim == 1 else next(iter(values.columns), None)


def in_column_order(data: ArrayLike, name: str, columns: Names) -> ArrayLike:
    """Points with their columns as in `columns`. Any others, such as the outputs, are dropped."""
    own = labels_of(data, one_point=len(columns or ()) > 1).columns
    order = column_order(own, name, columns)
    return data if order is None else data.take(order, axis=data.ndim - 1)


def matched(data: ArrayLike, name: str, points: Labels, per_input: bool = False) -> ArrayLike:
    """Results with their rows in the order of `points`, and if `per_input`, their columns too."""
    own = labels_of(data, one_point=per_input and _is_point(data, points))
    if per_input and (order := slope_order(own.columns, name, points.columns)) is not None:
        data = data.take(order, axis=data.ndim - 1)
    order = row_order(own.rows, name, points.rows)
    return data if order is None else data.take(order, axis=0)


def check_same_rows(arguments: dict[str, ArrayLike]) -> None:
    """Where the points have no index, nothing says which of two orders is theirs."""
    indexed = [(name, rows) for name, a in arguments.items() if (rows := labels_of(a).rows)]
    for name, rows in indexed[1:]:
        if rows != indexed[0][1] and set(rows) == set(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have the same index in different orders; expected "
                f"one order. {BY_POSITION}"
            )


def column_order(own: Names, name: str, columns: Names) -> list[int] | None:
    """Where each of `columns` is in `own`; `None` if they are to be taken by position."""
    if own is None or columns is None or own == columns:
        return None
    if missing := [column for column in columns if column not in own]:
        if _is_default(own) or _is_default(columns):
            return None
        unknown = [column for column in own if column not in columns]
        raise ValueError(
            f"{name} lacks the columns {missing}{f', and has {unknown}' if unknown else ''}; "
            f"expected {columns}. {BY_POSITION}"
        )
    if repeated := [c for c in columns if own.count(c) > 1 or columns.count(c) > 1]:
        raise ValueError(f"{name} cannot be matched, as the column {repeated[0]!r} is repeated.")
    return [own.index(column) for column in columns]


def slope_order(own: Names, name: str, columns: Names) -> list[int] | None:
    """`column_order`, which also matches names in one pattern, such as "dy/da" and "dy/db"."""
    if own is None or columns is None or len(own) == 1:  # one column serves every input
        return None
    if not set(columns) <= set(own):
        texts, first = list(map(str, own)), str(columns[0])
        patterns = {
            (text[:i], text[i + len(first) :])
            for text in texts
            for i in range(len(text))
            if text.startswith(first, i)
        }
        spelled = [[f"{head}{column}{tail}" for column in columns] for head, tail in patterns]
        if len(found := [names for names in spelled if set(names) <= set(texts)]) == 1:
            return column_order(texts, name, found[0])
        if fuller := [names for names in spelled if set(texts) < set(names)]:
            missing = [each for each in min(fuller) if each not in texts]
            raise ValueError(f"{name} lacks the columns {missing}; fill unknown ones with NaN.")
    return column_order(own, name, columns)


def row_order(own: Names, name: str, rows: Names) -> list[int] | None:
    """Where each of `rows` is in `own`; `None` if they are to be taken by position."""
    if own is None or rows is None or own == rows or len(own) != len(rows):
        return None
    numbered, same = _is_default(own) or _is_default(rows), set(own) == set(rows)
    if numbered and not same:
        return None
    # 0, 1, 2, … may be the original labels, or fresh ones that only count the rows.
    if numbered or not same or len(set(own)) < len(own):
        raise ValueError(
            f"{name} has {'its index in another order' if same else 'another index'} than the "
            f"points. To align it, pass .loc[X.index]. {BY_POSITION}"
        )
    position = {label: i for i, label in enumerate(own)}
    return [position[label] for label in rows]


def _is_default(names: list[Any]) -> bool:
    return names == list(range(len(names)))


def _is_point(data: ArrayLike, points: Labels) -> bool:
    """Whether a series has one entry per input, and not one per point."""
    rows, d = labels_of(data).rows or [], len(points.columns or ())
    return len(rows) == d > 1 and set(rows) != set(points.rows or ())
