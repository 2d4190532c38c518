"""Calls an index for the routes, on threads, and embeds simultaneous queries as one batch."""

import asyncio
import contextvars
import io
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from fastapi import HTTPException

from .._console import warn, warn_once
from .._data import ImageSource, Preprocessing, TooManyPixelsError, read_image
from .._distributed import share_of_cores
from .._embedding import Runner
from .._errors import KSPDError, RequestError
from .._index import Box, BrowsableIndex, Embedding, ModelChangedError, Record, Result, regions
from .._models import Tensors
from .._reports import lit_uri
from .._search import explain
from .batching import Batcher
from .kept import KeptQueries
from .limits import Limits
from .metrics import Metrics

T = TypeVar("T")
_SEARCHED_AT_ONCE = 256
_ADDED_AT_ONCE = 10  # Each decodes its picture, and in Milvus they wait for the same tick.
_EXPLAINED_WIDTH, _PREVIEW_SIDE = 640, 2048
_SECONDS_BETWEEN_EXPIRIES = 600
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
        return regions(self.content, [self.box])[0]


class Highlighted(NamedTuple):
    """Two images as data URIs, with the regions that make them similar highlighted."""

    query: str
    match: str


class _Model(NamedTuple):
    name: str
    runner: Runner


def _vectors_of(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    inputs: Tensors = {"pixels": torch.from_numpy(pixels).to(runner.processes.device)}
    outputs = runner.encode(inputs, ["embedding"])
    if runner.gives_up_half(outputs):  # fp16 overflowed, and the runner has switched to fp32.
        outputs = runner.encode(inputs, ["embedding"])
    return outputs["embedding"].cpu().numpy()


class Service:
    """Does the work of the routes.

    A query passes through three steps: decoding, the model, and the search. Each step has its own threads, so
    different requests can be in different steps at the same time.
    """

    def __init__(self, index: BrowsableIndex, limits: Limits, metrics: Metrics, kept: KeptQueries) -> None:
        self.index, self.kept = index, kept
        self._limits = limits
        self._metrics = metrics
        self._decoders = ThreadPoolExecutor(share_of_cores())
        self._callers = ThreadPoolExecutor(limits.queue)
        self._adders = asyncio.Semaphore(_ADDED_AT_ONCE)
        self._health = ThreadPoolExecutor(1)
        self._embed = Batcher(self._embed_batch, lambda: self._model.runner.batch_size)
        self._search = Batcher(self._search_batch, lambda: _SEARCHED_AT_ONCE)
        index.limit_waiting(_SECONDS_TO_BEGIN_A_CHANGE)
        self._loaded = _Model(*index.model()) if index.has_model() else None
        # The first search and the first pass of the model are slow, so prepare both now.
        if self._loaded:
            self._embed.thread.submit(self._loaded.runner.encode, self._loaded.runner.blank(1), ["embedding"]).result()
        index.search(np.ones((1, index.settings().dim)))
        threading.Thread(target=self._expire_for_ever, daemon=True).start()

    def _expire_for_ever(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_EXPIRIES)
            try:
                self.kept.expire()
                self.index.expire()
            except KSPDError as error:
                warn(str(error))

    @property
    def _model(self) -> _Model:
        if self._loaded is None:
            raise RequestError("This index was built from vectors, and has no model. Send vectors to /v1/search.")
        return self._loaded

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        """Run a method of the index in a thread, and return its result."""
        return await asyncio.wrap_future(self._callers.submit(contextvars.copy_context().run, work, *arguments))

    async def decoding(self, work: Callable[..., T], *arguments: object) -> T:
        """Run work that decodes a picture. Few run at once, since each may need much memory."""
        return await asyncio.wrap_future(self._decoders.submit(work, *arguments))

    async def check_health(self) -> None:
        await asyncio.wrap_future(self._health.submit(self.index.model if self._loaded else self.index.settings))

    async def _reading(self, work: Callable[[float], T]) -> T:
        """Call `work` with the limit on pixels. Every upload comes here before anything else reads it."""
        try:
            return await self.decoding(work, self._limits.megapixels * 10**6)
        except TooManyPixelsError as error:
            raise HTTPException(413, str(error)) from error
        except KSPDError as error:  # Its message names no file, so the client may see it.
            raise RequestError(str(error)) from error

    async def _decode(self, upload: Upload, preprocessing: Preprocessing) -> np.ndarray:
        def work(max_pixels: float) -> np.ndarray:
            if upload.box is None:
                return preprocessing.pixels(preprocessing.read(upload.content, max_pixels))
            return preprocessing.pixels(regions(read_image(upload.content, None, max_pixels), [upload.box])[0])

        return await self._reading(work)

    async def preview(self, upload: Upload) -> bytes:
        def work(max_pixels: float) -> bytes:
            picture = read_image(upload.content, _PREVIEW_SIDE, max_pixels)
            picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
            picture.save(file := io.BytesIO(), "JPEG", quality=92)
            return file.getvalue()

        return await self._reading(work)

    def _embed_batch(self, images: list[tuple[_Model, np.ndarray]]) -> list[Embedding]:
        """Embed each image with its model. Just after a rebuild, a batch can have two models."""
        models = {model.name: model for model, _ in images}
        pixels = [image for _, image in images]
        embeddings: dict[int, Embedding] = {}
        for name, model in models.items():
            positions = [i for i, (wanted, _) in enumerate(images) if wanted.name == name]
            vectors = _vectors_of(model.runner, np.stack([pixels[i] for i in positions]))
            for i, vector in zip(positions, vectors, strict=True):
                embeddings[i] = Embedding(name, vector)
            self._metrics.batches.observe(len(positions))
        return [embeddings[i] for i in range(len(images))]

    def _search_batch(self, queries: list[tuple[Embedding, dict[str, Any]]]) -> list[Result | Exception]:
        """Return a result or an error for each query. Those with the same options are searched together."""
        groups = defaultdict(list)
        for i, (embedding, options) in enumerate(queries):
            groups[embedding.model, repr(options)].append(i)
        outcomes: dict[int, Result | Exception] = {}
        for positions in groups.values():
            try:
                results = self.index.query_many([queries[i][0] for i in positions], **queries[positions[0]][1])
                outcomes.update(zip(positions, results, strict=True))
            except (RequestError, ModelChangedError) as error:
                outcomes.update(dict.fromkeys(positions, error))
        return [outcomes[i] for i in range(len(queries))]

    async def query(self, upload: Upload, **options: Any) -> tuple[Result, Embedding]:
        """Answer an upload. The options are those of `Index.query`."""
        while True:
            model = self._model
            embedding = await self._embed((model, await self._decode(upload, model.runner.preprocessing)))
            if not np.isfinite(embedding.vector).all():
                raise RequestError("This image's embedding is not finite. Try another image.")
            outcome = await self._search((replace(embedding, content=upload.content, box=upload.box), options))
            if isinstance(outcome, Result):
                self._metrics.answers.labels(str(outcome.known).lower()).inc()
                return outcome, embedding
            if not isinstance(outcome, ModelChangedError):
                raise outcome
            self._loaded = _Model(*await self.call(self.index.model))

    async def keep(self, upload: Upload, embedding: Embedding, result: Result) -> None:
        """Keep a query, if the server does. A failure must not cost the client its answer."""
        if self.kept.days:
            try:
                await self.decoding(lambda: self.kept.keep(upload.picture(), embedding, result))
            except KSPDError as error:
                warn_once(str(error))

    async def add(self, upload: Upload, label: str | None, id: str | None, meta: Mapping[str, str]) -> Record:
        await self._decode(upload, self._model.runner.preprocessing)
        async with self._adders:
            stored_id = await self.call(lambda: self.index.add_image(upload.picture(), label, id, meta))
        return await self.call(self.index.record, stored_id)

    async def explain(self, upload: Upload, id: str) -> Highlighted | None:
        """Compare an upload with a stored image. Return None if that image's file is unreadable."""
        stored = await self.call(self.index.image, id)
        _, runner = await self.call(self.index.model)
        # The pictures show the crop that the model sees, at a size for the screen.
        for_model = runner.preprocessing
        height = _EXPLAINED_WIDTH * for_model.height // for_model.width
        for_screen = replace(for_model, width=_EXPLAINED_WIDTH, height=height)
        pixels = await self._decode(upload, for_screen)

        def work() -> Highlighted | None:
            (explanation,) = explain(runner, upload.picture(), [stored])
            if explanation is None:
                return None
            query_heat, match_heat = explanation.heat
            return Highlighted(
                query=lit_uri(pixels, query_heat),
                match=lit_uri(for_screen.pixels(stored), match_heat),
            )

        return await asyncio.wrap_future(self._embed.thread.submit(work))
