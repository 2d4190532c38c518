"""The paper's frozen pipelines on a pretrained VGG-16 at 448 px, and the network's own fc features.

python -m benchmarks.frozen_paper FOLDER DATA [--screen] [KEY=VALUE ...]

The maps of conv5_3 are computed once, and kept in FOLDER in half precision. --screen tries the pool's options and
the normalisation in three folds of the training images.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from scipy.stats import binomtest
from sklearn.decomposition import KernelPCA
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.runs import percent
from kspd_retrieval._data import Batch, Sample, Splits, View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._pooling import unit
from kspd_retrieval._search import paired_difference
from kspd_retrieval._training import Job, load_recipe, parse_overrides, read_splits

BACKBONE = "vgg16.tv_in1k"
PUBLISHED = {"kspd-vgg": 78.5, "cov-vgg": 76.0, "fv-vgg": 71.3, "fc": 61.0}
VARIANTS = {
    **{f"kernel, eps = {eps}": ("kspd", {"eps": eps}) for eps in (1e-5, 1e-3, 0.1, 1.0)},
    **{f"covariance, eps = {eps}": ("cov", {"eps": eps}) for eps in (1e-3, 0.1, 1.0)},
    "kernel, θ = 1": ("kspd", {"theta": 1.0}),
    "kernel, softness = 1": ("kspd", {"softness": 1.0}),
}


class StoredMaps:
    """A batch source that reads each image's map from a file."""

    def __init__(self, file: Path, job: Job) -> None:
        views = [View(sample.path) for sample in (*job.splits.train, *job.splits.test)]
        self.rows = {view: row for row, view in enumerate(views)}
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            batches = job.runner.run_checked(views, ["last_map"], "Extracting")
            np.save(file, torch.cat([batch.tensors["last_map"].half() for batch in batches]).numpy())
        self.maps = np.load(file, mmap_mode="r")

    def of(self, views: Sequence[View]) -> torch.Tensor:
        return torch.from_numpy(self.maps[[self.rows[view] for view in views]]).float()

    def prepare(self, views: Sequence[View]) -> None:
        """They are all stored."""

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        return (Batch({"last_map": self.of(views)}, [None] * len(views)) for views in batches)


def job_of(name: str, settings: dict[str, Any], splits: Splits | None = None) -> Job:
    fixed = {"model.backbone": BACKBONE, "train.precision": "fp32", "train.cache": False}
    recipe = load_recipe(name, fixed | settings)
    return Job(recipe, splits or read_splits(recipe), Processes.single(None))


def by_recipe(job: Job, maps: StoredMaps) -> list[str]:
    job.runner = job.runner.reading(maps, 16)
    job.run()
    found = job.runner.collect([View(sample.path) for sample in job.splits.test], ["predicted"], "Naming")
    return [job.model.classes[number] for number in found.tensors["predicted"].tolist()]


@torch.no_grad()
def by_fc(splits: Splits, maps: StoredMaps) -> list[str]:
    """timm slides fc6 and fc7 over the larger map, and averages. The same SVM follows."""
    net = timm.create_model(BACKBONE, pretrained=True).eval()

    def features(samples: Sequence[Sample]) -> np.ndarray:
        views = [View(sample.path) for sample in samples]
        pooled = (net.features[-1](maps.of(views[start : start + 16])) for start in range(0, len(views), 16))
        return torch.nn.functional.normalize(torch.cat([net.forward_head(x, pre_logits=True) for x in pooled])).numpy()

    svm = LinearSVC(random_state=0).fit(features(splits.train), [sample.label for sample in splits.train])
    return svm.predict(features(splits.test)).tolist()


@torch.no_grad()
def screened(splits: Splits, maps: StoredMaps, name: str, options: dict[str, float]) -> Iterator[str]:
    """The pipeline's PCA needs only the descriptors' inner products, so each variant pools the maps once."""
    pool, views = kr.create_pool(name, 512, function="log", **options), [View(each.path) for each in splits.train]
    rows = torch.cat([unit(pool(maps.of(views[start : start + 16]))) for start in range(0, len(views), 16)])
    rows -= rows.mean(0)
    gram, labels = (rows @ rows.T).double().numpy(), np.array([each.label for each in splits.train])
    folds = np.arange(len(labels)) % 3
    for standardises in (True, False):
        right = 0
        for fold in range(3):
            asked, known = folds == fold, folds != fold
            pca = KernelPCA(known.sum() // 2 if standardises else None, kernel="precomputed").fit(gram[known][:, known])
            x = normalize(pca.transform(gram[:, known]) / (np.sqrt(pca.eigenvalues_) if standardises else 1))
            right += (
                LinearSVC(dual=True, random_state=0).fit(x[known], labels[known]).predict(x[asked]) == labels[asked]
            ).sum()
        yield percent(right / len(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    parser.add_argument("--screen", action="store_true")
    arguments = parser.parse_intermixed_args()
    settings = parse_overrides(arguments.settings) | {"data.root": arguments.data}
    whole = job_of("kspd-vgg", {"data.root": arguments.data})
    maps, splits = StoredMaps(arguments.folder / "maps.npy", whole), whole.splits
    del whole
    if arguments.screen:
        header = ["top-1", "half as many components as images, standardised", "all components, as they are"]
        return print_table(header, ([name, *screened(splits, maps, *VARIANTS[name])] for name in VARIANTS))

    def rows() -> Iterator[list[object]]:
        first = None
        for name in PUBLISHED:
            named = by_fc(splits, maps) if name == "fc" else by_recipe(job_of(name, settings, splits), maps)
            right = np.array([label == sample.label for label, sample in zip(named, splits.test, strict=True)], float)
            first = right if first is None else first
            low, high = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
            lead = paired_difference(first, right, np.arange(len(right)))
            figure = f"{percent(right.mean())} [{percent(low)}, {percent(high)}]"
            yield [name, figure, f"{percent(lead.mean)} [{percent(lead.low)}, {percent(lead.high)}]", PUBLISHED[name]]

    print_table(["", "top-1", "behind the first", "the paper"], rows())


if __name__ == "__main__":
    main()
