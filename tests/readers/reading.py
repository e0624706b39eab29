"""Reading a source as a user's command would, into something that is easy to compare."""

import math

from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, store=None, *, layout=None, mode="replace", overwrite=False, **options):
    store = Location.of(store or source.parent / f"{source.name}.store")
    how = {"layout": layout, "mode": mode, "overwrite": overwrite}
    return ingest(Location.of(source), store, ReadOptions(**options), **how)


def columns_of(store):
    """Each column's values or labels, with None for missing."""
    dense, columns = store.table().collect().to_dense(), store.columns

    def value(number, labels):
        return None if math.isnan(number) else labels[int(number)] if labels else float(number)

    return {
        name: [value(number, columns.categories.get(place)) for number in dense[:, place]]
        for place, name in enumerate(columns.names)
    }


def ratings_of(store, **how):
    block, users = store.table(**how).collect(), store.row_ids()
    entries = zip(block.entry_rows, block.indices, block.values, strict=True)
    return {(users[row], store.columns.names[column]): float(value) for row, column, value in entries}


def rating_lines(ratings):
    return "user,item,rating\n" + "".join(
        f"{user},{item},{value}\n" for (user, item), value in ratings.items()
    )
