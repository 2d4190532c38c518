"""Learns from all that an index holds, and switches to the new model only if it is no worse.

Each model is judged as it would be used: in a small index of its own, with its views, keypoints and calibration.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from .._console import quietly, say
from .._data import Sample, deal_folds, find_scenes, numbered, scene_numbers, share_scenes, vouched_for, write_table
from .._distributed import Processes
from .._embedding import sample_of_classes
from .._errors import RequestError
from .._files import StrPath, delete
from .._models import PooledNet, load_model
from .._recognition import FEWEST_IMAGES, MOST_CROSS_VALIDATED, Calibration, HeldOut
from .._search import paired_difference
from .building import Known, build, model_and_fit
from .evaluation import assess
from .exporting import calibration_images
from .folder import FolderStore
from .head import Fitted, Seen
from .listing import Listing
from .model import IndexModel, is_own
from .naming import Recogniser, stored_calibration
from .rebuilding import Succession, images_to_embed, rebuild, samples_of
from .store import Store

_FOLDS = 3
_FEWEST_QUERIES, _ENOUGH_QUERIES = 10, 500


@dataclass(frozen=True)
class _Holdings:
    """What the index held when retraining began.

    Attributes:
        learned: The images that the present model may have learned from.
        vectors: Those of the images that may be compared on, under that model.
        queries: The calibration images.
    """

    name: str
    model: PooledNet
    calibration: Calibration | None
    fitted: Fitted | None
    seen: Seen
    samples: Sequence[Sample]
    learned: set[Path]
    vectors: Known
    queries: Sequence[Sample]

    @classmethod
    def read(cls, store: Store, model: IndexModel, scratch: Path) -> Self:
        if is_own(name := store.state.settings.model):
            raise RequestError("kspd cannot train a module of your own. Train it, and give it to `index.rebuild`.")
        old, images = model.load(name), images_to_embed(store, None, scratch)
        samples, seen = samples_of(store, images), Seen.read(store)
        validated = set(HeldOut.parse(old.held_out).evidence.digests.tolist()) if old.held_out else set()
        firsts = {sample.path: images[sample.path][0] for sample in samples if sample.split is None}
        # An index of an earlier format does not say. Only what was taught to it is surely new.
        learned = {
            p for p, each in firsts.items() if (each in seen if seen else not each.picture) or each.digest in validated
        }

        labelled = [sample for sample in samples if sample.label is not None]
        if len(labelled) > MOST_CROSS_VALIDATED:
            kept = sample_of_classes(numbered(sample.label for sample in labelled), MOST_CROSS_VALIDATED)
            labelled = [labelled[i] for i in np.sort(kept)]
        vectors = store.vectors([images[sample.path][0].id for sample in labelled])
        known = {sample.path: vector for sample, vector in zip(labelled, vectors, strict=True)}
        delete(scratch / "calibration")
        queries, now = (
            calibration_images(store, scratch / "calibration"),
            Seen.of(each for of in images.values() for each in of),
        )
        return cls(name, old, stored_calibration(store), Fitted.read(store), now, samples, learned, known, queries)


class _Retraining:
    def __init__(
        self,
        held: _Holdings,
        recipe: StrPath | None,
        overrides: Mapping[str, Any] | None,
        scratch: Path,
        processes: Processes,
    ) -> None:
        self._held, self._recipe, self._overrides, self._scratch, self._processes = (
            held,
            recipe,
            overrides,
            scratch,
            processes,
        )
        self._own_fit = held.fitted if held.fitted and held.fitted.backbone else None
        self._final: PooledNet | None = None

    def _fit(self, samples: Sequence[Sample]) -> tuple[PooledNet, Known]:
        """Fit a head as the index fitted its own."""
        assert self._own_fit
        model, fit = model_and_fit(self._own_fit.backbone, self._own_fit.image_size, samples)
        return fit.run(model, self._processes) if fit else (model, {})

    def learn(self, samples: Sequence[Sample]) -> tuple[PooledNet, Known]:
        if self._recipe is None and self._own_fit:
            return self._fit(samples)
        from .._workflows.fit_head import fit_head
        from .._workflows.train import train

        table, run = self._scratch / "images.csv", self._scratch / "run"
        rows = [
            [each.path, vouched_for(each.label), each.scene] for each in samples if each.split is None and each.label
        ]
        write_table(table, ["path", "label", "scene"], rows)
        if self._recipe is None:
            return fit_head(load_model(self._held.model, copy=True).to(self._processes.device), table), {}
        delete(run)
        train(self._recipe, self._overrides, out=run, data=table, device=str(self._processes.device))
        return load_model(run), {}

    def final(self) -> tuple[PooledNet, Fitted | None]:
        """Return the model that has learned from everything, and the record of its fit if the index can repeat that."""
        samples = self._held.samples
        model = self._final or self.learn(samples)[0]
        own = self._own_fit if self._recipe is None else None
        return model, own and own.again(model, samples)

    def _outcomes(
        self, model: PooledNet, known: Known, gallery: Sequence[Sample], queries: Sequence[Sample]
    ) -> np.ndarray:
        """Return whether an index of `gallery` names each query, or NaN for one that cannot be read."""
        device, folder = str(self._processes.device), self._scratch / "trial"
        store = FolderStore(folder, "cpu")
        with quietly():
            build(store, Listing(self._scratch, None, gallery), model, "exact", None, self._processes, known)
            with store.reading():
                # The present model answers as it does in the index, whose calibration may not be one for this gallery.
                calibration = self._held.calibration if model is self._held.model else None
                recogniser = Recogniser.of(store, calibration or stored_calibration(store))  # type: ignore[arg-type]
                found = assess(store, IndexModel(store, None, device), recogniser, Listing(folder, None, queries))
        store.close()
        delete(folder)
        right = {query.path: float(outcome) for query, outcome in zip(found.queries, found.right, strict=True)}
        return np.array([right.get(query.path, np.nan) for query in queries])

    def _trials(self) -> Iterator[tuple[Sequence[Sample], np.ndarray, np.ndarray]]:
        """Yield queries that neither model has learned from, with the outcomes of the old one and of the new."""
        held = self._held
        samples = [sample for sample in held.samples if sample.path in held.vectors]
        labels = {sample.label for sample in samples}
        queries = [query for query in held.queries if query.label in labels]
        queries = list(compress(queries, ~share_scenes(queries, samples)))
        if len(queries) >= FEWEST_IMAGES:
            say(f"Comparing on {len(queries):,} calibration images.")
            self._final, known = self.learn(held.samples)
            old = self._outcomes(held.model, held.vectors, samples, queries)
            yield queries, old, self._outcomes(self._final, known, samples, queries)
            return

        scenes = find_scenes(samples).numbers
        samples = [replace(each, scene=str(n), meta={"scene": str(n)}) for each, n in zip(samples, scenes, strict=True)]
        folds = (
            deal_folds(numbered(sample.label for sample in samples), scenes, _FOLDS)
            if len(labels) > 1
            else np.full(len(samples), -1)
        )
        is_learned = np.array([sample.path in held.learned for sample in samples], bool)
        is_new = (folds >= 0) & ~np.isin(scenes, scenes[is_learned])
        # If the head has learned nearly every scene, and the index knows how, it is fitted again without each fold.
        refits_old = self._own_fit and is_new.sum() < min(FEWEST_IMAGES, (folds >= 0).sum() / 3)
        if not refits_old:
            folds[~is_new] = -1
        if (folds >= 0).sum() < _FEWEST_QUERIES:
            raise RequestError(
                f"Comparing two models takes {_FEWEST_QUERIES} labelled photographs of scenes that the present one has "
                f"not learned from, and the index has {(folds >= 0).sum()}. Nothing was changed. Add more, or run "
                "`kspd index calibrate` on some. `kspd index rebuild --model` switches without comparing."
            )
        for fold in np.unique(folds[folds >= 0]):
            queries, gallery = (list(compress(samples, mask)) for mask in (folds == fold, folds != fold))
            if len({sample.label for sample in gallery}) < 2 or {q.label for q in queries}.isdisjoint(
                g.label for g in gallery
            ):
                continue
            say(f"Comparing on {len(queries):,} images, in fold {fold + 1} of up to {_FOLDS}.")
            new = self._outcomes(*self.learn(gallery), gallery, queries)
            earlier = [sample for sample in gallery if sample.path in held.learned or sample.split]
            if refits_old and self._recipe is None and len(earlier) == len(gallery):
                yield queries, new, new
            else:
                model, known = self._fit(earlier or gallery) if refits_old else (held.model, held.vectors)
                yield queries, self._outcomes(model, known, gallery, queries), new

    def compare(self) -> dict[str, Any]:
        queries: list[Sample] = []
        old, new = np.empty(0), np.empty(0)
        for asked, of_old, of_new in self._trials():
            queries, old, new = [*queries, *asked], np.r_[old, of_old], np.r_[new, of_new]
            if len(queries) >= _ENOUGH_QUERIES:
                break
        is_counted = ~np.isnan(new - old)
        if not is_counted.any():
            raise RequestError("No scene could be held out and named. Nothing was changed. Add photographs of others.")
        old, new, scenes = old[is_counted], new[is_counted], scene_numbers(queries)[is_counted]
        return {
            "old": {"top1": float(old.mean())},
            "new": {"top1": float(new.mean())},
            "lead": asdict(paired_difference(new, old, scenes)),
            "queries": len(scenes),
            "scenes": len(set(scenes.tolist())),
            "promoted": bool(new.sum() >= old.sum()),
        }


def retrain(
    store: Store, model: IndexModel, recipe: StrPath | None, overrides: Mapping[str, Any] | None, processes: Processes
) -> dict[str, Any]:
    """Do what `Index.retrain` describes."""
    with tempfile.TemporaryDirectory() as scratch:
        held = store.read(_Holdings.read, store, model, Path(scratch))
        retraining = _Retraining(held, recipe, overrides, Path(scratch), processes)
        outcome = retraining.compare()
        if not outcome["promoted"]:
            return outcome
        say("The new model is no worse. It now learns from everything, and takes over.")
        new, fitted = retraining.final()
    figures = f"top-1 {outcome['old']['top1']:.1%} before and {outcome['new']['top1']:.1%} after, on held-out scenes"
    succession = Succession(model, "retrain", f"Retrained: {figures}", held.name, held.seen, fitted)
    rebuild(store, new, None, None, processes, succession)
    return outcome
