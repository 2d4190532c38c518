"""Collects the facts that `kspd index info` prints."""

from typing import Any

from .catalogue import Catalogue
from .store import Store


def describe(store: Store) -> dict[str, Any]:
    """Check the index's model, and return the facts that `Index.info` lists."""

    def work(catalogue: Catalogue) -> dict[str, Any]:
        settings = catalogue.settings
        store.check_model(settings.model)
        facts = {
            "count": settings.count,
            "labels": catalogue.count_classes(),
            "dim": settings.dim,
            **store.search_facts(catalogue),
            "fingerprint": settings.model.removeprefix("model-"),
            "format_version": settings.format_version,
        }
        if facts["labels"]:
            facts |= store.selection(catalogue).calibration.summary()
        return facts

    return store.read(work)
