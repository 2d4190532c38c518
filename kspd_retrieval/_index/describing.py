"""What `index info` tells."""

from typing import Any

from .catalogue import Catalogue
from .store import Store


def describe(store: Store) -> dict[str, Any]:
    """See `Index.info`."""

    def work(catalogue: Catalogue) -> dict[str, Any]:
        settings = catalogue.settings
        store.check_model(settings.model)
        facts = {"count": settings.count, "labels": catalogue.count_classes(), "dim": settings.dim}
        facts |= store.search_facts(catalogue)
        names = {"fingerprint": settings.model.removeprefix("model-"), "format_version": settings.format_version}
        return facts | names | (store.selection(catalogue).calibration.summary() if facts["labels"] else {})

    return store.read(work)
