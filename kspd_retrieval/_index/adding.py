"""Adds the images of DATA to an index. Every process embeds, and only the main process writes."""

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
from .._models import ModelSource, PooledNet, load_model, model_of_embeddings
from .catalogue import AnyCatalogue, Catalogue
from .items import Changes, Update
from .listing import Listing, require_same_model
from .store import model_name


class Writer(Generic[AnyCatalogue]):
    """The state of a change that only the main process has: the open catalogue and the update.

    Its methods are called through `Processes.from_main`, so they return only values that can be
    sent to the other processes. Closing `stack` ends the change.
    """

    catalogue: AnyCatalogue
    update: Update

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack

    def begin(self, writing: AbstractContextManager[AnyCatalogue]) -> str:
        """Open the catalogue for writing, and return the name of the index's model."""
        self.catalogue = self.stack.enter_context(writing)
        return self.catalogue.settings.model

    def plan(self, listing: Listing) -> list[Sample]:
        """Make the changes that need no embedding, and return the samples that must be embedded."""
        self.update = Update(self.catalogue, listing)
        if listing.vectors is None:
            return self.update.plan()
        require_same_model(listing.vectors, self.catalogue.settings.model)
        for samples, vectors in listing.vectors.chunks(self.catalogue.settings.dim):
            self.update.put(samples, vectors)
        return []


def model_to_build_with(listing: Listing, source: ModelSource | None, image_size: int | None) -> PooledNet:
    """Load the model for a new index. If DATA is a `.npz` file, this model must have written it."""
    if listing.vectors is None:
        return load_model(source, image_size=image_size, copy=True)
    if image_size is not None:
        raise KSPDError(
            f"{listing.vectors.file} contains embeddings, so an image size has no effect. Leave the image size out."
        )
    model = model_of_embeddings(source, listing.vectors.fingerprint)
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
    """Add the listing's new and changed images, and update the labels and columns of the rest.

    Args:
        writing: Opens the catalogue for writing. Only the main process calls it.
        prune: Also remove the images that are no longer in DATA. See `Update.prune`.
        runner_of: Takes the name of the index's model, and returns a runner for it.
        known: Embeddings that have been computed already, by path.
    """
    with ExitStack() as stack:
        writer = Writer[Catalogue](stack)
        skipped: list[str] = []
        name_of_model = processes.from_main(lambda: writer.begin(writing()))
        pending = processes.from_main(lambda: writer.plan(listing))
        if pending:
            runner = runner_of(name_of_model)
            for samples, vectors in embed_samples(runner, pending, skipped, known):
                if processes.is_main:
                    writer.update.put(samples, vectors)

        def finish() -> Changes:
            if prune:
                writer.update.prune()
            changes = writer.update.changes
            changes.skipped = skipped
            may_have_labels = listing.columns or any(sample.label for sample in listing.samples)
            if changes.added and not may_have_labels and writer.catalogue.count_classes():
                warn(
                    "The new images have no label, so they cannot help to recognise a query. "
                    "To label them, add them again with --label."
                )
            stack.close()
            return changes

        return processes.from_main(finish)
