"""Embeds, searches and changes an index for the routes, without blocking the event loop."""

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
# A change that waits for its turn occupies a place in the queue, which searches need too.
_SECONDS_TO_BEGIN_A_CHANGE = 10


@dataclass(frozen=True)
class Upload:
    """An uploaded file, and the box in it to use, if the request has one."""

    content: bytes
    box: Box | None = None

    def picture(self) -> ImageSource:
        if self.box is None:
            return self.content
        return crops(self.content, [self.box])[0]


class Highlighted(NamedTuple):
    """Two images as data URIs, with the regions that make them similar highlighted."""

    query: str
    match: str


class _Model(NamedTuple):
    name: str
    runner: Runner


class _Embedding(NamedTuple):
    model: str  # The name of the model that made it.
    vector: np.ndarray


class _ModelChangedError(Exception):
    """The index was rebuilt with another model after the image was embedded."""


def _vectors_of(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    inputs: Tensors = {"pixels": torch.from_numpy(pixels).to(runner.processes.device)}
    outputs = runner.encode(inputs, ["embedding"])
    if runner.gives_up_half(outputs):  # fp16 overflowed, and the runner has switched to fp32.
        outputs = runner.encode(inputs, ["embedding"])
    return outputs["embedding"].cpu().numpy()


def item_with(catalogue: Catalogue, id: str) -> Item:
    """Return the image with this id, as typed or in normal form. Raise a 404 if there is none."""
    for spelling in (id, as_label(id)):
        for item in catalogue.find("id", spelling):
            return item
    raise no_such_image(id)


class Service:
    """Does the work of the routes, on threads.

    An upload passes through three steps: decoding, the model, and then a search or a change. Each
    step has its own threads, so different requests can be in different steps at the same time.
    """

    def __init__(self, store: Store, limits: Limits, metrics: Metrics) -> None:
        self.store = store
        self._limits = limits
        self._metrics = metrics
        self._decoders = ThreadPoolExecutor(share_of_cores())
        self._writer = ThreadPoolExecutor(1)
        self._embed = Batcher(self._embed_batch, lambda: self._model.runner.batch_size)
        self._search = Batcher(self._search_batch, lambda: _SEARCHED_AT_ONCE)
        self._model = store.read(self._model_of)
        # The first search and the first pass of the model are slow, so prepare both now.
        store.read(store.selection)
        runner = self._model.runner
        self._embed.thread.submit(runner.encode, runner.blank(1), ["embedding"]).result()

    def _model_of(self, catalogue: Catalogue) -> _Model:
        return _Model(catalogue.settings.model, self.store.runner(catalogue.settings.model))

    async def read(self, work: Callable[[Catalogue], T]) -> T:
        """Run `work` on the catalogue in a thread, and return its result."""
        return await asyncio.to_thread(self.store.read, work)

    async def check_health(self) -> None:
        await self.read(self._model_of)

    async def _write(self, change: Callable[[Catalogue], T]) -> T:
        """Apply a change after those that are waiting, and return once it is safely stored."""
        deadline = time.monotonic() + _SECONDS_TO_BEGIN_A_CHANGE

        def work() -> T:
            patience = deadline - time.monotonic()
            if patience <= 0:
                raise KSPDError("A change was refused, because the changes before it took too long.")
            with self.store.writing(patience=patience) as catalogue:
                return change(catalogue)

        return await asyncio.wrap_future(self._writer.submit(work))

    async def _decode(self, upload: Upload, preprocessing: Preprocessing) -> np.ndarray:
        def work() -> np.ndarray:
            self._limits.check_pixels(upload.content)
            try:
                return preprocessing.pixels(upload.picture())
            except KSPDError as error:  # Its message names no file, so the client may see it.
                raise RequestError(str(error)) from error

        return await asyncio.wrap_future(self._decoders.submit(work))

    def _embed_batch(self, images: list[tuple[_Model, np.ndarray]]) -> list[_Embedding]:
        """Embed each image with its model. Just after a rebuild, a batch can have two models."""
        models = {model.name: model for model, _ in images}
        pixels = [image for _, image in images]
        embeddings: dict[int, _Embedding] = {}
        for name, model in models.items():
            positions = [i for i, (wanted, _) in enumerate(images) if wanted.name == name]
            vectors = _vectors_of(model.runner, np.stack([pixels[i] for i in positions]))
            for i, vector in zip(positions, vectors, strict=True):
                embeddings[i] = _Embedding(name, vector)
            self._metrics.batches.observe(len(positions))
        return [embeddings[i] for i in range(len(images))]

    async def _with_embedding(self, upload: Upload, use: Callable[[_Embedding], Awaitable[T]]) -> T:
        """Embed an upload and pass it to `use`. Start again if the index's model has changed."""
        while True:
            model = self._model
            pixels = await self._decode(upload, model.runner.preprocessing)
            embedding = await self._embed((model, pixels))
            if not np.isfinite(embedding.vector).all():
                raise RequestError("This image's embedding is not finite. Try another image.")
            try:
                return await use(embedding)
            except _ModelChangedError:
                self._model = await self.read(self._model_of)

    def _search_batch(self, queries: list[tuple[_Embedding, Request]]) -> list[Result | Exception]:
        """Return a result or an error for each query, so that one bad query does not fail the rest.

        Queries with the same options are searched together.
        """
        embeddings = [embedding for embedding, _ in queries]

        def work(catalogue: Catalogue) -> list[Result | Exception]:
            outcomes: dict[int, Result | Exception] = {}
            groups = defaultdict(list)
            for i, (embedding, request) in enumerate(queries):
                if embedding.model == catalogue.settings.model:
                    groups[request].append(i)
                else:
                    outcomes[i] = _ModelChangedError()
            for request, positions in groups.items():
                vectors = np.stack([embeddings[i].vector for i in positions])
                try:
                    results = Answering(self.store, catalogue, request).to_vectors(vectors)
                    outcomes.update(zip(positions, results, strict=True))
                except RequestError as error:
                    outcomes.update(dict.fromkeys(positions, error))
            return [outcomes[i] for i in range(len(queries))]

        return self.store.read(work)

    async def query(self, upload: Upload, request: Request) -> Result:
        async def search(embedding: _Embedding) -> Result:
            outcome = await self._search((embedding, request))
            if isinstance(outcome, Exception):
                raise outcome
            self._metrics.answers.labels(str(outcome.known).lower()).inc()
            return outcome

        return await self._with_embedding(upload, search)

    async def add(
        self,
        upload: Upload,
        label: str | None,
        id: str | None,
        meta: Mapping[str, str],
    ) -> Item:
        def change(catalogue: Catalogue, embedding: _Embedding) -> Item:
            if embedding.model != catalogue.settings.model:
                raise _ModelChangedError
            copy = Copy.of(upload.picture(), label, id, meta)
            stored_id = copy.add_to(catalogue, lambda: embedding.vector)
            return item_with(catalogue, stored_id)

        async def write(embedding: _Embedding) -> Item:
            return await self._write(lambda catalogue: change(catalogue, embedding))

        return await self._with_embedding(upload, write)

    async def relabel(self, id: str, label: str | None) -> Item:
        def change(catalogue: Catalogue) -> Item:
            old = item_with(catalogue, id)
            new = old._replace(label=as_label(label or ""))
            catalogue.update(old, new)
            return new

        return await self._write(change)

    async def remove(self, id: str) -> Item:
        def change(catalogue: Catalogue) -> Item:
            item = item_with(catalogue, id)
            catalogue.delete([item.row])
            return item

        return await self._write(change)

    async def explain(self, upload: Upload, id: str) -> Highlighted | None:
        """Compare an upload with a stored image. Return None if that image's file is unreadable."""
        stored = await self.read(lambda catalogue: catalogue.picture_of(item_with(catalogue, id)))
        runner = (await self.read(self._model_of)).runner
        # The pictures show the crop that the model sees, at a size for the screen.
        for_model = runner.preprocessing
        height = _EXPLAINED_WIDTH * for_model.height // for_model.width
        for_screen = replace(for_model, width=_EXPLAINED_WIDTH, height=height)
        pixels = await self._decode(upload, for_screen)

        def work() -> Highlighted | None:
            (explanation,) = explain(runner, upload.picture(), [stored], keypoints=False)
            if explanation is None:
                return None
            query_heat, match_heat = explanation.heat
            return Highlighted(
                query=lit_uri(pixels, query_heat),
                match=lit_uri(for_screen.pixels(stored), match_heat),
            )

        # Only one thread may run the model.
        return await asyncio.wrap_future(self._embed.thread.submit(work))
