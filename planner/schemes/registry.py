"""Every scheme that the planner knows."""

from ..common.errors import require_known
from .column_wise import COLUMN_WISE
from .data_parallel import DATA_PARALLEL
from .grid import GRID
from .row_exchange import ROW_EXCHANGE
from .row_wise import ROW_WISE
from .scheme import Scheme
from .table_column_wise import TABLE_COLUMN_WISE
from .table_row_wise import TABLE_ROW_WISE
from .table_wise import TABLE_WISE

# Simplest first: of two equal candidates, the search takes the earlier.
SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        TABLE_WISE,
        DATA_PARALLEL,
        COLUMN_WISE,
        TABLE_COLUMN_WISE,
        ROW_WISE,
        TABLE_ROW_WISE,
        GRID,
        ROW_EXCHANGE,
    )
}
BASELINE = TABLE_WISE  # what savings are measured against


def get_scheme(name: str) -> Scheme:
    require_known("sharding type", name, SCHEMES)
    return SCHEMES[name]
