"""The levels of a model's categories and fidelity, from its data."""

from torch import Tensor

from ..arguments.arrays import is_transformed
from ..arguments.labels import Names
from ..data.columns import Roles
from ..kernels.discrete import Categories, Discrete, Fidelity
from ..operators.rows import Rows
from .scaling import Scaling


def discrete_for(roles: Roles, points: Tensor, scaling: Scaling) -> Discrete | None:
    """The covariances between the levels that `points` have."""
    if not roles.axes:
        return None
    if not len(points):
        raise ValueError("cat_dims and fidelity_dim need data, which gives their levels.")
    X = scaling(Rows(points)).X
    if roles.fidelity is not None and len(X[:, roles.fidelity].unique()) < 2:
        raise ValueError("fidelity_dim has one level in the data; expected two or more.")
    kinds = {axis: Fidelity if axis == roles.fidelity else Categories for axis in roles.axes}
    columns = [kind(axis, X[:, axis].unique()) for axis, kind in kinds.items()]
    centre = scaling(Rows((scaling.lower + scaling.span / 2)[None])).X[0]
    return Discrete(columns, centre, scaling.span / scaling.width)


def unknown_codes(X: Tensor, discrete: Discrete | None, scaling: Scaling) -> dict[int, Tensor]:
    """For each categorical column, whether each point has a code that the data lacks."""
    return {
        column.axis: (scaling(Rows(X)).X[..., column.axis, None] - column.levels).abs().amin(-1)
        > 1e-9 * (1 + column.levels.abs().max())
        for column in (discrete.columns if discrete else ())
        if isinstance(column, Categories)
    }


def check_categories(
    X: Tensor, discrete: Discrete | None, scaling: Scaling, columns: Names
) -> None:
    """Refuse points `X` of a category that the model has no data for."""
    if is_transformed(X):
        return
    for axis, unknown in unknown_codes(X := X.detach(), discrete, scaling).items():
        if unknown.any():
            raise ValueError(
                f"Column {repr(columns[axis]) if columns else axis} has the code "
                f"{float(X[..., axis][unknown][0]):g}, which is no category of the training data. "
                "To learn a new one, build a new model on all the data; to optimise over them, use "
                "BoTorch's optimize_acqf_mixed."
            )
