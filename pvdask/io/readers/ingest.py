"""Reading a source into a store, as a snapshot that replaces it or as a batch that extends it."""

from dataclasses import replace
from typing import Literal

from pvdask.data.names import match_names
from pvdask.exceptions import InputError, RunError
from pvdask.io.location import Location
from pvdask.io.readers import sources
from pvdask.io.readers.assemble import assemble
from pvdask.io.readers.files import File
from pvdask.io.readers.pieces import LineError
from pvdask.io.readers.prize import is_prize, read_prize
from pvdask.io.readers.ratings import ParsedRatings, find_roles, read_ratings
from pvdask.io.readers.sources import read_titles, read_users
from pvdask.io.readers.tables import ParsedTable, read_table
from pvdask.io.readers.tabular import open_tabular
from pvdask.io.store import versions
from pvdask.io.store.manifest import NewerFormatError, digest, is_store
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import Store
from pvdask.parallel import progress


def ingest(
    source: Location,
    store: Location,
    options: ReadOptions,
    *,
    layout: Literal["dense", "sparse"] | None = None,
    mode: Literal["replace", "append"] = "replace",
    overwrite: bool = False,
) -> Store:
    """The store changes in one step or not at all. `overwrite` allows a folder that holds other files."""
    original = Store.open(source) if not source.info() and is_store(source) else None
    files = [] if original else sources.find_files(source)
    if source == store and original is None:
        raise InputError(f"{store} is the source itself. Name a new folder for the store.")
    versions.check_place(store, overwrite)
    replaces = versions.current_version(store)
    earlier = Store.open(store) if mode == "append" and versions.was_published(store) else None

    if original:
        content = original.fingerprint
    else:  # A batch is known by its content, so that a copy of it is known too.
        content = sources.content_digest(files) if mode == "append" else sources.listing_digest(files)
    identity = digest([content, replace(options, expect=()).to_dict()])
    if current := _if_current(store, identity, options, layout, mode):
        progress.note(f"The store {store} already holds this {'batch' if earlier else 'source'}")
        return current
    history = [*(earlier.manifest.sources if earlier else []), identity]
    if earlier and identity in earlier.manifest.sources:  # Only the layout is to change.
        original, earlier, history = earlier, None, history[:-1]
    try:
        with versions.drafting(store, replaces) as draft:
            parsed = original or _read(files, options, draft.scratch, earlier)
            manifest = assemble(parsed, earlier, draft, layout, options, history)
            draft.publish(manifest)
    except LineError as error:
        raise error.explained() from None
    except (InputError, RunError, OSError) as error:
        # A run that publishes first clears away the others' files.
        if versions.current_version(store) != replaces:
            if current := _if_current(store, identity, options, layout, mode):
                return current
            raise versions.changed_meanwhile(store) from error
        if isinstance(error, OSError):
            raise RunError(f"Cannot write the store {store}: {error}. Repeat the command.") from error
        raise
    return Store(store, manifest)


def _if_current(
    location: Location, identity: str, options: ReadOptions, layout: str | None, mode: str
) -> Store | None:
    """The store, if it is whole and reading the source would not change it."""
    try:
        store = Store.open(location)
        held = store.manifest.sources
        same = identity in held if mode == "append" else held == [identity] and _serves(store, options.expect)
        if not same or layout not in (None, store.layout):
            return None
        store.verify()
    except NewerFormatError:
        raise
    except InputError:
        return None
    versions.finish(location, store.manifest)
    return store


def _serves(store: Store, expect: tuple[str, ...]) -> bool:
    """False if asking for these names could change how the store's source is read."""
    if expect == store.options.expect:
        return True
    if store.columns.ratings:
        return not match_names(expect, store.manifest.fields)
    return len(match_names(expect, store.columns.names or ())) == len(set(expect))


def _read(
    files: list[File], options: ReadOptions, scratch: Location, earlier: Store | None
) -> ParsedRatings | ParsedTable:
    source = sources.open_source(files, scratch, options)
    if earlier is not None and options.format == "auto":
        options = replace(options, format="ratings" if earlier.columns.ratings else "table")
    first = next((file for file in source.data if file.size), source.data[0])
    if options.format == "netflix" or (options.format != "table" and is_prize(first)):
        parsed = read_prize(source.data, options, scratch)
    else:
        table = open_tabular(source.data, options)
        roles = find_roles(table, options, source.named_as_ratings)
        if roles is None:
            if earlier is None or earlier.columns.ratings:
                return read_table(table, options, scratch)
            return read_table(table, options, scratch, earlier.columns, earlier.n_rows)
        if options.format == "auto" and not source.named_as_ratings:
            progress.note(
                f"Reading {table.name} as user, item and rating. If it is a table, give --format table"
            )
        parsed = read_ratings(table, roles, options, scratch)
    titles = read_titles(source.titles) if source.titles else {}
    return replace(parsed, titles=titles, users=read_users(source.users) if source.users else None)
