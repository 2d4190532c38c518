"""The commands of `kspd index` that keep a catalogue right: its classes, its history, its export and its model."""

from typing import Any

from .._console import say
from .shared import Device, Folder, IndexModel, Json, Reading, show, show_json


def classes(folder: Folder, table: str | None = None, /, *, column: str | None = None, json: Json = False) -> None:
    """List an index's classes, or set their columns from a table.

    Example: `kspd index classes indexes/photos products.csv`

    Args:
        table: One row for each class, with a column `label`. Classes and columns that it lacks stay as they are.
        column: The labels' column, if it has another name, as in label=sku.
    """
    from .._index import Index
    from .._reports import aligned

    with Index(folder) as index:
        if table is not None:
            say(f"Set the columns of {index.set_classes(Reading([column] if column else None).of(table)):,} classes.")
        listed = index.classes()
    if json:
        show_json(listed)
    elif table is None:
        names = list({name: None for each in listed for name in each["meta"]})
        former = ["formerly"] * any(each["former_labels"] for each in listed)
        rows = [
            [
                each["label"],
                f"{each['count']:,}",
                *(each["meta"].get(name, "") for name in names),
                *(", ".join(each["former_labels"]) for _ in former),
            ]
            for each in listed
        ]
        show(aligned([["label", "images", *names, *former], *rows]))


def rename(folder: Folder, old: str, new: str, /) -> None:
    """Give a class another label. In later DATA, the old label stands for the new one.

    Example: `kspd index rename indexes/photos Royal-Gala Gala`

    Args:
        old: The class's label.
        new: Its new label. If a class already has it, the two are merged.
    """
    from .._index import Index

    with Index(folder) as index:
        say(f"Renamed {old} to {new} in {index.rename(old, new):,} images.")


def history(folder: Folder, /, *, clear: bool = False, json: Json = False) -> None:
    """List an index's changes of the last 30 days, the newest first.

    Example: `kspd index history indexes/photos`

    Args:
        clear: Delete the history now, with the removed photographs that it keeps. Nothing in it can then be undone.
    """
    from .._index import Index
    from .._reports import aligned

    with Index(folder) as index:
        if clear:
            say(f"Deleted the history of {index.clear_history():,} changes.")
        changes = index.history()
    if json:
        show_json(changes)
    elif not clear:
        rows = [
            [each["id"], each["time"], each["origin"], each["description"] + " (undone)" * each["undone"]]
            for each in changes
        ]
        show(aligned(rows) if rows else "No change in the last 30 days.")


def undo(folder: Folder, change: str | None = None, /, *, device: Device = None, model: IndexModel = None) -> None:
    """Take a change back. What later changes have touched stays as it is.

    Example: `kspd index undo indexes/photos`

    Args:
        change: Its id, from `kspd index history`. The default is the last change that is not undone.
    """
    from .._index import Index

    with Index(folder, device, model=model) as index:
        say(f"Undid: {index.undo(change)['description']}.")


def export(folder: Folder, target: str, /, *, model: IndexModel = None) -> None:
    """Write an index's images, tables, vectors and model to a new folder, which is DATA.

    Example: `kspd index export indexes/photos exported`

    Args:
        target: A new folder.
    """
    from .._index import Index

    with Index(folder, "cpu", model=model) as index:
        say(f"Exported {index.export(target):,} images to {target}.")


def _verdict(outcome: dict[str, Any]) -> str:
    lead = {name: f"{100 * value:+.1f}" for name, value in outcome["lead"].items()}
    decision = "The index keeps its model, since the new one is worse."
    if outcome["promoted"]:
        decision = "The index now has the new model. `kspd index rollback` returns to the old one."
    return (
        f"old top-1  {outcome['old']['top1']:.1%}\nnew top-1  {outcome['new']['top1']:.1%}\n"
        f"lead       {lead['mean']} points  ({lead['low']} to {lead['high']})\n"
        f"Measured on {outcome['queries']:,} images, from {outcome['scenes']:,} scenes that neither model had learned. "
        f"The brackets give a paired 95% interval.\n{decision}"
    )


def retrain(
    folder: Folder,
    recipe: str | None = None,
    /,
    *settings: str,
    device: Device = None,
    json: Json = False,
    model: IndexModel = None,
) -> None:
    """Learn from all that an index holds, and switch to the new model if it is no worse.

    Example: `kspd index retrain indexes/photos`

    Args:
        recipe: As for `kspd train`. By default the head is fitted again, on the index's own backbone.
        settings: Keys of that recipe with new values, as in train.epochs=5.
    """
    from .._index import Index
    from .._training import parse_overrides

    with Index(folder, device, model=model) as index:
        outcome = index.retrain(recipe, parse_overrides(settings))
    if json:
        show_json(outcome)
    else:
        show(_verdict(outcome))


def rollback(folder: Folder, /, *, device: Device = None, model: IndexModel = None) -> None:
    """Return an index to the model before its present one. Every image and label stays.

    Example: `kspd index rollback indexes/photos`
    """
    from .._index import Index

    with Index(folder, device, model=model) as index:
        index.rollback()
        say(f"{folder} now has the model {index.info()['fingerprint']}.")
