"""Reading a source into a store, as a snapshot that replaces it or as a batch that extends it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.data.names import match_names
from pvdask.exceptions import InputError, RunError
from pvdask.io.location import Location
from pvdask.io.readers import sources
from pvdask.io.readers.attributes import last_values, read_attributes, without_columns
from pvdask.io.readers.cells import are_floats
from pvdask.io.readers.files import Export, File, check_unchanged
from pvdask.io.readers.footers import knowing_labels
from pvdask.io.readers.lakes import with_partitions
from pvdask.io.readers.pieces import LineError
from pvdask.io.readers.prize import is_prize, read_prize
from pvdask.io.readers.published import read_films, read_users
from pvdask.io.readers.ratings import ParsedRatings, read_ratings
from pvdask.io.readers.roles import describe_roles, find_roles, is_implicit, roles_by_name, title_among
from pvdask.io.readers.settling import again_if_changed
from pvdask.io.readers.tables import read_table
from pvdask.io.readers.tabular import Tabular, open_tabular
from pvdask.io.store import ids, versions
from pvdask.io.store.build import Origin
from pvdask.io.store.build_ratings import Ratings, build_ratings, held_users, shuffle_store
from pvdask.io.store.build_table import TableSource, build_table
from pvdask.io.store.changes import have_same_rows, lost_share
from pvdask.io.store.manifest import Manifest, NewerFormatError, digest, is_store
from pvdask.io.store.options import ROLES, ReadOptions
from pvdask.io.store.rewriting import without_forgotten
from pvdask.io.store.shuffle import Entries, Partition, RepeatedEntryError, write_partition
from pvdask.io.store.store import ID, Store
from pvdask.io.store.versions import Draft
from pvdask.parallel import progress, tasks

_MOST_LOST = 0.5


@again_if_changed
def ingest(
    source: Location,
    store: Location,
    options: ReadOptions,
    *,
    layout: Literal["dense", "sparse"] | None = None,
    mode: Literal["replace", "append"] | None = None,
    overwrite: bool = False,
    is_copy: bool = False,
    forgotten: Sequence[dict[str, Any]] = (),
    review: Callable[[Store], None] = lambda staged: None,
) -> Store:
    """The store changes in one step or not at all. `overwrite` allows a folder that holds other files.

    With no `mode` the source is a snapshot that may not erase most of the store. If the store `is_copy` of
    one source, which the user may well edit, only its size counts for that. `forgotten` adds to the store's
    own records of erased rows. `review` sees the new version before it counts, and may raise.
    """
    original = Store.open(source) if not source.info() and is_store(source) else None
    files = [] if original else sources.find_files(source)
    if source == store and original is None:
        raise InputError(f"{store} is the source itself. Name a new folder for the store.")
    versions.check_place(store, overwrite)
    replaces = versions.current_version(store)
    earlier = Store.open(store) if mode == "append" and versions.was_published(store) else None

    before = Store.open(store) if replaces else None
    inherited = [record for known in (before, original) if known for record in known.manifest.forgotten]
    barred = list({record["salt"]: record for record in [*inherited, *forgotten]}.values())
    # The one source that a store holds loses nothing by being read in another way.
    if before and before.manifest.sources == [_identity(source, original, files, before.options, "replace")]:
        before = None

    identity = _identity(source, original, files, options, mode)
    if current := _if_current(store, identity, options, layout, mode):
        note_held(current, mode)
        return current
    held = earlier.manifest.sources if earlier else []
    history = [*held, identity]
    if earlier and _holds_batch(earlier, identity):  # Only the layout is to change.
        original, earlier, history = earlier, None, held
    try:
        if earlier:  # The files that the next version keeps must be where they belong.
            versions.finish(store, earlier.manifest)
        with versions.drafting(store, replaces) as draft, ExitStack() as stack:
            with _unchanged(files, source):
                parsed = original or _read(source, files, options, draft.scratch, earlier)
                manifest = _assemble(parsed, earlier, draft, layout, options, history)
            staged = Store(store, replace(manifest, forgotten=barred))
            n_old = earlier.n_rows if earlier else 0
            staged, draft = stack.enter_context(without_forgotten(staged, draft, n_old))
            if earlier and identity in held and layout is None and have_same_rows(earlier, staged):
                versions.discard(draft)
                note_held(earlier, mode)
                return earlier
            review(staged)
            if before and mode is None:
                _check_loss(before, staged, is_copy and len(before.manifest.sources) == 1)
            draft.publish(staged.manifest)
    except LineError as error:
        raise error.explained() from None
    except (InputError, RunError, OSError) as error:
        # A concurrent run that publishes first removes this run's draft, which may be the cause.
        if versions.current_version(store) != replaces:
            if current := _if_current(store, identity, options, layout, mode):
                return current
            raise versions.changed_meanwhile(store) from error
        if isinstance(error, OSError):
            raise RunError(f"Cannot write the store {store}: {error}. Repeat the command.") from error
        raise
    return staged


def _check_loss(before: Store, staged: Store, by_size: bool) -> None:
    if (lost := lost_share(before, staged, by_size)) > _MOST_LOST:
        count, unit = (before.n_entries, "ratings") if before.manifest.ratings else (before.n_rows, "rows")
        raise InputError(
            f"This source would erase {lost:.0%} of the store {before.location}, which has {count:,} {unit}. "
            "If it is a batch, give --ingest append. If it is now the whole data, give --ingest replace."
        )


@contextmanager
def _unchanged(files: list[File], source: Location) -> Iterator[None]:
    """Report a source that changed while it was read, whether or not that caused another error."""
    try:
        yield
    except Exception:
        check_unchanged(files, source)
        raise
    check_unchanged(files, source)


def held_store(
    source: Location, store: Location, options: ReadOptions, layout: str | None, mode: str | None
) -> Store | None:
    """The store, if `ingest` would leave it as it is."""
    original = Store.open(source) if not source.info() and is_store(source) else None
    files = [] if original else sources.find_files(source)
    return _if_current(store, _identity(source, original, files, options, mode), options, layout, mode)


def note_held(store: Store, mode: str | None) -> None:
    progress.note(
        f"The store {store.location} already holds this {'batch' if mode == 'append' else 'source'}"
    )
    note_roles(store)


def note_roles(store: Store) -> None:
    """Say which columns of its source a store of ratings was read from."""
    if columns := _recorded_roles(store):
        progress.note(
            f"The ratings were read with {describe_roles(columns, store.options.feedback == 'implicit')}"
        )
    elif store.manifest.fields:
        progress.note("The ratings had no header, so their columns were taken by position")


def _recorded_roles(store: Store) -> dict[str, str]:
    """Empty without a header. Stores of earlier releases record only the columns that flags named."""
    header = store.manifest.fields
    if len(header) < 2:
        return {}
    named = {role: header[j] for role, j in roles_by_name(header).items()}
    recorded = store.options.roles
    if {"user", "item"} <= recorded.keys() and store.options.feedback == "implicit":
        return recorded
    found = {role: name for role, name in named.items() if name not in recorded.values()} | recorded
    return {"user": header[0], "item": header[1]} | found


def _identity(
    source: Location, original: Store | None, files: list[File], options: ReadOptions, mode: str | None
) -> str:
    if original:
        content = original.fingerprint
    elif isinstance(source, Export):
        content = source.content if mode == "append" else source.stamp
    else:  # A batch is identified by its content, so that a copy of it is recognised too.
        content = sources.content_digest(files) if mode == "append" else sources.listing_digest(files)
    return digest([content, options.identity])


def _if_current(
    location: Location, identity: str, options: ReadOptions, layout: str | None, mode: str | None
) -> Store | None:
    """The store, if it is whole and reading the source would not change it."""
    try:
        store = Store.open(location)
        held = store.manifest.sources
        same = held == [identity] and _serves(store, options.expect)
        same = _holds_batch(store, identity) if mode == "append" else same
        if not same or layout not in (None, store.layout):
            return None
        if mode != "append":  # An append could not repair the store, so it does not verify it.
            store.verify()
    except NewerFormatError:
        raise
    except InputError:
        return None
    versions.finish(location, store.manifest)
    return store


def _holds_batch(store: Store, identity: str) -> bool:
    """False if a later batch may have replaced some of its rows or ratings."""
    only_adds = not store.has_ids or store.options.duplicates == "sum"
    return identity in store.manifest.sources[0 if only_adds else -1 :]


def _serves(store: Store, expect: tuple[str, ...]) -> bool:
    """False if the store's source might be read differently now, as when these names are asked for."""
    # Earlier releases read a table's codes as numbers, and kept neither repeats nor items' attributes.
    if not (store.manifest.is_whole if store.manifest.ratings else store.manifest.conventions is not None):
        return False
    if expect == store.options.expect:
        return True
    if store.columns.ratings:
        return not match_names(expect, store.manifest.fields)
    return len(match_names(expect, store.columns.names or ())) == len(set(expect))


def _read(
    location: Location, files: list[File], options: ReadOptions, scratch: Location, earlier: Store | None
) -> ParsedRatings | TableSource:
    source = sources.open_source(files, scratch, _typed_like(options, earlier))
    if earlier is not None and options.format == "auto":
        options = replace(options, format="ratings" if earlier.columns.ratings else "table")
    first = next((file for file in source.data if file.size), source.data[0])
    if options.format == "netflix" or (options.format != "table" and is_prize(first)):
        parsed, described = read_prize(source.data, options, scratch), {}
    else:
        options = knowing_labels(options, earlier.columns) if earlier else options
        table = open_tabular(with_partitions(source.data, location), options)
        roles = find_roles(table, options, source.named_as_ratings)
        if roles is None:
            is_batch = earlier is not None and not earlier.columns.ratings
            return read_table(table, options, scratch, earlier if is_batch else None)
        taken = describe_roles(roles.names(table.header or ()), is_implicit(table, roles, options))
        is_guess = options.format == "auto" and not source.named_as_ratings and not options.roles
        progress.note(
            f"Reading {table.name} with {taken}" + ". If it is a table, give --format table" * is_guess
        )
        parsed = read_ratings(table, roles, options, scratch)
        described = read_attributes(table, roles, options, earlier)
    titles, films = read_films(source.titles) if source.titles else ({}, None)
    items = [*filter(None, [films]), *tasks.gather([described["item"]] if "item" in described else [])]
    parsed = replace(parsed, titles=titles, items=last_values(items) if items else None)
    if parsed.items and (title := title_among(parsed.items.column_names)):
        named = parsed.items.select([ID, title]).drop_null().to_pydict()
        parsed = replace(parsed, titles=dict(zip(*named.values(), strict=True)) | titles)
    users = [described["user"]] if "user" in described else []
    if source.users:
        users.append(tasks.submit("read-users", read_users, source.users))
        to_predict = tasks.run("list-users", _users_to_predict, users[-1], scratch / "users")
        parsed = replace(parsed, partitions=[*parsed.partitions, to_predict])
    return replace(parsed, users=tasks.submit("join-attributes", last_values, users) if users else None)


def open_table(location: Location, options: ReadOptions, scratch: Location) -> tuple[Tabular, TableSource]:
    """A table's cells as they are written, and how to read their values, with no store made of them."""
    if not location.info() and is_store(location):
        raise InputError(f"{location} is a store, which does not keep cells as they were. Give its source.")
    source = sources.open_source(sources.find_files(location), scratch, options)
    table = open_tabular(with_partitions(source.data, location), options)
    if find_roles(table, options, source.named_as_ratings):
        raise InputError(
            f"{table.name} holds ratings, whose gaps pvdask fit --target all predicts. "
            "If it is a table, give --format table."
        )
    return table, read_table(table, options, scratch)


def _typed_like(options: ReadOptions, earlier: Store | None) -> ReadOptions:
    """Give a batch's columns the store's types, so that they do not depend on the batch's values."""
    if earlier is None or earlier.columns.ratings:
        return options
    labelled = tuple(map(earlier.columns.name, earlier.columns.categories))
    numeric = tuple(set(earlier.columns.names or ()).difference(labelled))
    return replace(
        options, categorical=labelled, numeric=numeric, absent=options.absent or earlier.options.absent
    )


def _assemble(
    parsed: ParsedRatings | TableSource | Store,
    earlier: Store | None,
    draft: Draft,
    layout: str | None,
    options: ReadOptions,
    sources: list[str],
) -> Manifest:
    is_whole = all(held.manifest.is_whole for held in (parsed, earlier) if isinstance(held, Store))
    if isinstance(parsed, Store):
        options = parsed.options
        parsed = _parse_store(parsed, earlier, draft)
    if earlier is not None and earlier.columns.ratings != isinstance(parsed, ParsedRatings):
        raise InputError(
            f"Of the store {earlier.location} and this batch, one holds ratings and the other a table. "
            "Check --format, or replace the store instead of appending."
        )
    if isinstance(parsed, TableSource):
        if earlier is not None and parsed.has_ids != bool(earlier.options.id_column):
            raise InputError(
                f"The store {earlier.location} was read with{'out' * parsed.has_ids} --id, and "
                "its batches must be too."
            )
        return build_table(parsed, earlier, draft, layout, Origin(options.to_dict(), sources))
    if parsed.roles:  # Later runs say what was read, and models look for the same names in new data.
        options = replace(options, **{f"{role}_column": parsed.roles.get(role) for role in ROLES})  # type: ignore[arg-type]
    if parsed.is_implicit:  # An event that is repeated counts again.
        duplicates = "sum" if options.duplicates == "error" else options.duplicates
        options = replace(options, feedback="implicit", duplicates=duplicates)
    if earlier is not None and (earlier.options.feedback == "implicit") != (options.feedback == "implicit"):
        raise InputError(
            f"Of the store {earlier.location} and this batch, one holds ratings and the other counts or "
            "events. Check --rating and --feedback, or replace the store instead of appending."
        )
    if earlier is not None and (
        are_floats(earlier.files.texts("column")) or are_floats(earlier.id_loaders()[0]())
    ):
        raise InputError(
            f"The store {earlier.location} spells ids such as 1 as 1.0, so a batch would not match them. "
            "Ingest its whole source again, into a new store."
        )
    ratings = _with_labels(parsed, earlier, options.drop)
    try:
        return build_ratings(
            ratings, earlier, draft, layout, Origin(options.to_dict(), sources, parsed.fields, is_whole)
        )
    except RepeatedEntryError as error:
        user, item = ratings.user(error.args[0]), ratings.columns.name(error.args[1])
        first, second = parsed.places(user, item)
        raise InputError(
            f"User {user!r} has a repeated rating of item {item!r}, at {first} and at {second}. "
            "Remove one, or give --duplicates last or --duplicates mean. If lines are events such as clicks, "
            "give --feedback implicit."
        ) from None


def _with_labels(parsed: ParsedRatings, earlier: Store | None, drop: tuple[str, ...]) -> Ratings:
    """A column that a batch drops leaves the store's attributes too."""
    users, items, titles = [parsed.users], [parsed.items], parsed.titles
    if earlier:
        if held := held_users(earlier):
            users.insert(0, tasks.submit("drop-attributes", without_columns, held, drop))
        items.insert(0, (described := earlier.items()) and without_columns(described, drop))
        title = title_among(earlier.manifest.item_attributes or [])
        titles = titles if title and match_names(drop, [title]) else earlier.titles | titles
    users, items = ([table for table in tables if table is not None] for tables in (users, items))
    ratings = Ratings.of(
        parsed.partitions,
        earlier,
        titles,
        tasks.submit("join-attributes", last_values, users) if users else None,
        joined if items and (joined := last_values(items)).num_columns > 1 else None,
    )
    if not ratings.n_users or not ratings.columns.count:
        raise InputError("The source holds no ratings. Check that it was saved whole, and what --drop names.")
    return ratings


def _users_to_predict(users: pa.Table, location: Location) -> Partition:
    """A user whose attribute is empty is there to be predicted, even without ratings."""
    unknown = reduce(pc.or_, (pc.equal(column, "") for column in users.columns[1:]))
    listed, nothing = users[ID].filter(unknown).combine_chunks(), np.empty(0, np.int32)
    entries = Entries(ids.encode(listed)[0], nothing, np.empty(0, np.int64), nothing, np.empty(0, np.float32))
    return write_partition(entries, location)


def _parse_store(store: Store, earlier: Store | None, draft: Draft) -> ParsedRatings | TableSource:
    if store.columns.ratings:
        blocks, duplicates = range(store.grid.n_blocks), store.options.duplicates
        partitions = shuffle_store(store, blocks, draft.scratch / "source", duplicates)
        return ParsedRatings(
            partitions, lambda user, item: [], (), store.titles, held_users(store), store.items()
        )
    if earlier is not None:
        raise InputError(
            f"{store.location} is the store of a table, which cannot be a batch. Give the table's file."
        )
    return TableSource.of_store(store)
