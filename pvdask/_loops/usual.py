"""The loops that most fits of the searched kernel need, in the order in which they need them.

The list only decides what is compiled ahead of its use. A loop that it lacks is compiled when it is called.
"""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from numba.core.sigutils import normalize_signature

# In numba's notation, except that f4:2 is a contiguous float32 array of two dimensions, ROWS are compressed
# rows, and T is the float type that is given beside them.
_ROWS = "i8:1, i4:1, T:1"
_DUAL = "f8:1, f8:1, f8:2, f8:2, f8:1"
_IN_BOTH_TYPES = {
    "karma.scale_rows": "i8:1, i4:1, f4:1, f8:2, b1, f8, T:1",
    "products.fill_dense": "ROWS, i4:1, i4:1, T:2, u4:2",
    "rows.renumber": "ROWS, i4:1",
    "products.fill_strips": "ROWS, T:3",
    "products._fill_postings": "ROWS, u4:1, u2:1, T:1",
    "products.count_dense": "u4:2, u4:3, T:2",
    "products.add_common": "ROWS, i4:1, T:3, T:2, T:2",
    "products._add_tail": "ROWS, i4:1, u4:1, Tuple((u2:1, T:1)), Tuple((u2:1, T:1)), T:1, T:2, T:2",
    "formula.combine": "T:2, T:2, u4:2, u4:3, T:2, T:2, Tuple((T:1, T:1, T:1, i8)), T:2, i8, i8",
}
_FIRST = {
    "rows.take_rows": "ROWS, i8:1",
    "rows._add_moments": "i4:1, T:1, f8:2",
    "multiply.project_masks": "ROWS, T:2",
    "rows.compress": "T:2",
    "rows.join_rows": "Tuple((ROWS)), Tuple((ROWS))",
}
_SOLVING = {
    "multiply.covary_by_group": "ROWS, f8:2, f8:1, i8:1, f8:3",
    "dual.project": f"f8:2, f8, {_DUAL}",
    "dual.least_loss": f"f8:2, {_DUAL}",
}
_LAST = {
    "karma.mirror": "T:2, i8, i8, i8, i8",
    "multiply._few_by_column": "ROWS, T:3, T:2",
    "rows.compress": "T:2",
}


def usual_loops() -> Iterator[tuple[Any, Any]]:
    """Each loop, with the types of its arguments."""
    for float_type, loops in [("f4", _FIRST | _IN_BOTH_TYPES | _SOLVING), ("f8", _IN_BOTH_TYPES | _LAST)]:
        for name, arguments in loops.items():
            module, function = name.split(".")
            arguments = re.sub(r"\bT\b", float_type, arguments.replace("ROWS", _ROWS))
            arguments = re.sub(r":(\d)", lambda found: f"[{':, ' * (int(found[1]) - 1)}::1]", arguments)
            loop = getattr(import_module(f"pvdask._loops.{module}"), function)
            yield loop, normalize_signature(f"({arguments},)")[0]
