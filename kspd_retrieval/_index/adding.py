"""Adding DATA to an index. Every process embeds, and the main one writes."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Generic

import numpy as np

from .._console import warn
from .._data import Sample
from .._distributed import Processes
from .._embedding import Runner, embed_samples
from .._errors import KSPDError
from .._models import ModelSource, PooledNet, best_model, own_model
from .catalogue import AnyCatalogue, Catalogue
from .items import Changes, Listing, Update, require_same_model
from .store import model_name


class Writer(Generic[AnyCatalogue]):
    """The main process's part of a change. Its methods return only what can be sent to the others."""

    catalogue: AnyCatalogue
    update: Update

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack

    def begin(self, writing: AbstractContextManager[AnyCatalogue]) -> str:
        """Returns the name of the index's model."""
        self.catalogue = self.stack.enter_context(writing)
        return self.catalogue.settings.model

    def plan(self, listing: Listing) -> list[Sample]:
        """Returns the samples that must be embedded."""
        self.update = Update(self.catalogue, listing)
        if listing.vectors is None:
            return self.update.plan()
        require_same_model(listing.vectors, self.catalogue.settings.model)
        for chunk in listing.vectors.chunks(self.catalogue.settings.dim):
            self.update.put(*chunk)
        return []


def model_to_build_with(listing: Listing, source: ModelSource | None, image_size: int | None) -> PooledNet:
    if listing.vectors is None:
        return best_model(source, image_size)
    if image_size is not None:
        raise KSPDError(f"{listing.vectors.file} holds vectors, which have no image size. Leave that out.")
    model = own_model(source)
    require_same_model(listing.vectors, model_name(model))
    return model


def add(
    writing: Callable[[], AbstractContextManager[Catalogue]],
    listing: Listing,
    prune: bool,
    processes: Processes,
    runner_of: Callable[[str], Runner],
    known: Mapping[Path, np.ndarray] | None = None,
) -> Changes:
    """`runner_of` takes the name of the index's model. `known` has embeddings that need not be made again."""
    with ExitStack() as stack:
        writer, skipped = Writer[Catalogue](stack), list[str]()
        model = processes.from_main(lambda: writer.begin(writing()))
        if pending := processes.from_main(lambda: writer.plan(listing)):
            for chunk in embed_samples(runner_of(model), pending, skipped, known):
                if processes.is_main:
                    writer.update.put(*chunk)

        def finish() -> Changes:
            if prune:
                writer.update.prune()
            writer.update.changes.skipped = skipped
            labelled = listing.columns or any(sample.label for sample in listing.samples)
            if writer.update.changes.added and not labelled and writer.catalogue.count_classes():
                warn("The new images have no label, so they name no query. Add them again with --label to give one.")
            stack.close()
            return writer.update.changes

        return processes.from_main(finish)
