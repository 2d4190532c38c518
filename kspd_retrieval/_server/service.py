"""What the routes do to an index: embed, search and change it, without blocking the event loop."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from .._data import ImageSource, Preprocessing, as_label
from .._distributed import share_of_cores
from .._embedding import Runner
from .._errors import KSPDError, RequestError
from .._index import Answering, Box, Catalogue, Copy, Item, Request, Result, Store, crops
from .._models import Tensors
from .._reports import lit_uri
from .._search import explain
from .batching import Batcher
from .limits import Limits
from .metrics import Metrics
from .refusals import no_such_image

T = TypeVar("T")
_SEARCHED_AT_ONCE = 256
_EXPLAINED_WIDTH = 640
# A change that waits holds a place in the queue, which the searches need.
_SECONDS_TO_BEGIN_A_CHANGE = 10


@dataclass(frozen=True)
class Upload:
    """A file as it was sent, and the part of it that matters."""

    content: bytes
    box: Box | None = None

    def picture(self) -> ImageSource:
        return self.content if self.box is None else crops(self.content, [self.box])[0]


class _Model(NamedTuple):
    name: str
    runner: Runner


class _Embedding(NamedTuple):
    model: str
    vector: np.ndarray


class _ModelChangedError(Exception):
    """The index got another model after the image was embedded."""


def _vectors_of(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    inputs: Tensors = {"pixels": torch.from_numpy(pixels).to(runner.processes.device)}
    found = runner.encode(inputs, ["embedding"])
    if runner.gives_up_half(found):
        found = runner.encode(inputs, ["embedding"])
    return found["embedding"].cpu().numpy()


def item_with(catalogue: Catalogue, id: str) -> Item:
    for spelling in (id, as_label(id)):
        for item in catalogue.find("id", spelling):
            return item
    raise no_such_image(id)


class Service:
    """An upload passes three stages, which run side by side: decoding, the model, and a search or a change."""

    def __init__(self, store: Store, limits: Limits, metrics: Metrics) -> None:
        self.store, self._limits, self._metrics = store, limits, metrics
        self._decoders = ThreadPoolExecutor(share_of_cores())
        self._writer = ThreadPoolExecutor(1)
        self._embed = Batcher(self._embed_batch, lambda: self._model.runner.batch_size)
        self._search = Batcher(self._search_batch, lambda: _SEARCHED_AT_ONCE)
        self._model = store.read(self._model_of)
        store.read(store.selection)
        # The first pass takes longest, so no request should be it.
        runner = self._model.runner
        self._embed.thread.submit(runner.encode, runner.blank(1), ["embedding"]).result()

    def _model_of(self, catalogue: Catalogue) -> _Model:
        return _Model(catalogue.settings.model, self.store.runner(catalogue.settings.model))

    async def read(self, work: Callable[[Catalogue], T]) -> T:
        return await asyncio.to_thread(self.store.read, work)

    async def check_health(self) -> None:
        await self.read(self._model_of)

    async def _write(self, change: Callable[[Catalogue], T]) -> T:
        """It returns once the change will outlast a kill."""

        deadline = time.monotonic() + _SECONDS_TO_BEGIN_A_CHANGE

        def work() -> T:
            if (patience := deadline - time.monotonic()) <= 0:
                raise KSPDError("A change was refused, since those before it took too long.")
            with self.store.writing(patience=patience) as catalogue:
                return change(catalogue)

        return await asyncio.wrap_future(self._writer.submit(work))

    async def _decode(self, upload: Upload, preprocessing: Preprocessing) -> np.ndarray:
        def work() -> np.ndarray:
            self._limits.check_pixels(upload.content)
            try:
                return preprocessing.pixels(upload.picture())
            except KSPDError as error:  # It is about the upload, and so names no file.
                raise RequestError(str(error)) from error

        return await asyncio.wrap_future(self._decoders.submit(work))

    def _embed_batch(self, images: list[tuple[_Model, np.ndarray]]) -> list[_Embedding]:
        embeddings: dict[int, _Embedding] = {}
        for model in {model.name: model for model, _ in images}.values():
            positions = [i for i, (own, _) in enumerate(images) if own.name == model.name]
            vectors = _vectors_of(model.runner, np.stack([images[i][1] for i in positions]))
            embeddings |= {i: _Embedding(model.name, vector) for i, vector in zip(positions, vectors, strict=True)}
            self._metrics.batches.observe(len(positions))
        return [embeddings[i] for i in range(len(images))]

    async def _with_embedding(self, upload: Upload, use: Callable[[_Embedding], Awaitable[T]]) -> T:
        while True:
            model = self._model
            embedding = await self._embed((model, await self._decode(upload, model.runner.preprocessing)))
            if not np.isfinite(embedding.vector).all():
                raise RequestError("The model gives no finite embedding for this image. Try another.")
            try:
                return await use(embedding)
            except _ModelChangedError:
                self._model = await self.read(self._model_of)

    def _search_batch(self, asked: list[tuple[_Embedding, Request]]) -> list[Result | Exception]:
        """Queries with the same options are searched at once. A mistake in some leaves the others alone."""

        def work(catalogue: Catalogue) -> list[Result | Exception]:
            outcomes: dict[int, Result | Exception] = {}
            groups = defaultdict(list)
            for i, (embedding, request) in enumerate(asked):
                if embedding.model == catalogue.settings.model:
                    groups[request].append(i)
                else:
                    outcomes[i] = _ModelChangedError()
            for request, positions in groups.items():
                vectors = np.stack([asked[i][0].vector for i in positions])
                try:
                    results = Answering(self.store, catalogue, request).to_vectors(vectors)
                    outcomes.update(zip(positions, results, strict=True))
                except RequestError as error:
                    outcomes.update(dict.fromkeys(positions, error))
            return [outcomes[i] for i in range(len(asked))]

        return self.store.read(work)

    async def query(self, upload: Upload, request: Request) -> Result:
        async def search(embedding: _Embedding) -> Result:
            outcome = await self._search((embedding, request))
            if isinstance(outcome, Exception):
                raise outcome
            self._metrics.answers.labels(str(outcome.known).lower()).inc()
            return outcome

        return await self._with_embedding(upload, search)

    async def add(self, upload: Upload, label: str | None, id: str | None, meta: Mapping[str, str]) -> Item:
        def change(catalogue: Catalogue, embedding: _Embedding) -> Item:
            if embedding.model != catalogue.settings.model:
                raise _ModelChangedError
            copy = Copy.of(upload.picture(), label, id, meta)
            return item_with(catalogue, copy.add_to(catalogue, lambda: embedding.vector))

        return await self._with_embedding(upload, lambda made: self._write(lambda catalogue: change(catalogue, made)))

    async def relabel(self, id: str, label: str | None) -> Item:
        def change(catalogue: Catalogue) -> Item:
            old = item_with(catalogue, id)
            catalogue.update(old, new := old._replace(label=as_label(label or "")))
            return new

        return await self._write(change)

    async def remove(self, id: str) -> Item:
        def change(catalogue: Catalogue) -> Item:
            item = item_with(catalogue, id)
            catalogue.delete([item.row])
            return item

        return await self._write(change)

    async def explain(self, upload: Upload, id: str) -> list[str] | None:
        """The upload and a stored image as data URIs, lit where they are alike. None if that image's file has gone."""
        stored = await self.read(lambda catalogue: catalogue.picture_of(item_with(catalogue, id)))
        runner = (await self.read(self._model_of)).runner
        seen = runner.preprocessing
        large = replace(seen, width=_EXPLAINED_WIDTH, height=_EXPLAINED_WIDTH * seen.height // seen.width)
        pixels = await self._decode(upload, large)

        def work() -> list[str] | None:
            (found,) = explain(runner, upload.picture(), [stored], keypoints=False)
            if found is None:
                return None
            return [lit_uri(pixels, found.heat[0]), lit_uri(large.pixels(stored), found.heat[1])]

        return await asyncio.wrap_future(self._embed.thread.submit(work))
