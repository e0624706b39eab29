"""Whether a run is for every item, and whether its flags and data allow what it asks."""

from dataclasses import fields

from pvdask.exceptions import InputError, name_some
from pvdask.io.store.store import Store
from pvdask.workflow.settings import CLASSIFICATION, EVERY_ITEM, ModelSettings, RunSettings

_MODELS = ("auto", "karma-ridge")
_USED_SETTINGS = ("models", "alpha", "degree", "centres", "effort", "seed")


def check_flags(settings: RunSettings) -> None:
    """What can be refused before any data is read."""
    if settings.top and not _names_all(settings):
        raise InputError(
            f"--top ranks all items, so it needs --target {EVERY_ITEM}. Give that, or drop --top."
        )


def is_for_every_item(settings: RunSettings, store: Store) -> bool:
    """Raises an error if the run cannot be done as asked."""
    if not (store.columns.ratings or settings.columns_are_items):
        is_a_column = EVERY_ITEM in (store.columns.names or ())
        if settings.probe or settings.top or (EVERY_ITEM in settings.targets and not is_a_column):
            flag = "--probe" if settings.probe else "--top" if settings.top else f"--target {EVERY_ITEM}"
            raise InputError(
                f"{flag} needs ratings, but the source was read as a table with the columns "
                f"{name_some(store.columns.names or ())}. Name a column with --target alone or, if the lines "
                "are user,item,rating, add --format ratings."
            )
        return False
    if not _names_all(settings):
        return False
    if others := [name for name in settings.targets if name != EVERY_ITEM]:
        raise InputError(
            f"--target {EVERY_ITEM} cannot stand beside {name_some(others)}. Give those in another run."
        )
    if unused := _unused_flags(settings):
        raise InputError(
            f"--target {EVERY_ITEM} has no use for {', '.join(unused)}. Its model follows "
            "--model karma-ridge, --alpha, --degree, --centres, --effort and --seed."
        )
    return True


def _names_all(settings: RunSettings) -> bool:
    return EVERY_ITEM in settings.targets or bool(settings.probe and not settings.targets)


def _unused_flags(settings: RunSettings) -> list[str]:
    model, usual = settings.model, ModelSettings()
    changed = [
        field.name for field in fields(model) if getattr(model, field.name) != getattr(usual, field.name)
    ]
    return [
        *(f"--model {name}" for name in model.models if name not in _MODELS),
        *(f"--{name}" for name in changed if name not in _USED_SETTINGS),
        *(["--feature"] if settings.attributes else []),
        *([f"--task {CLASSIFICATION}"] if settings.task == CLASSIFICATION else []),
    ]
