"""A bare `index build` of a train split, against the usual pools on the same layers and focus, and a class token.

python -m benchmarks.bare_index FOLDER DATA [--backbones NAME ...]

FOLDER keeps the indexes and the outcomes, so that a later call repeats nothing.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.runs import percent
from kspd_retrieval._data import Splits, find_scenes, in_scenes, scenes_of_queries
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner, embed_samples
from kspd_retrieval._search import paired_difference
from kspd_retrieval._training import Caches, Job, load_recipe, read_splits

DINO = "vit_small_patch14_dinov2.lvd142m"
PROCESSES = Processes.single(None)


def kept(file: Path, work: Callable[[], Any]) -> np.ndarray:
    if not file.exists():
        np.save(file, work())
    return np.load(file)


def classified(runner: Runner, splits: Splits) -> np.ndarray:
    """Whether the model's classifier is right, for each test image."""
    vectors = np.concatenate([rows for _, rows in embed_samples(runner, splits.test, [])])
    return is_right(runner.model, vectors, splits)


def is_right(model: Any, vectors: np.ndarray, splits: Splits) -> np.ndarray:
    predicted = model.classify(next(model.parameters()).new_tensor(vectors)).argmax(1).tolist()
    return np.array([model.classes[i] == sample.label for i, sample in zip(predicted, splits.test, strict=True)], float)


def ours(index: Path, data: str, backbone: str, splits: Splits) -> np.ndarray:
    """Whether the index is right, and whether its model's classifier is."""
    with kr.Index.open(index) if index.exists() else kr.Index.build(index, data, backbone, split="train") as built:
        runner = Runner.of(kr.load_model(index), PROCESSES)
        vectors = np.concatenate([rows for _, rows in embed_samples(runner, splits.test, [])])
        results = (
            built.query_many([each.path for each in splits.test])
            if built.info()["keypoints"]
            else built.search(vectors)
        )
        named = [result.label == each.label for result, each in zip(results, splits.test, strict=True)]
    return np.stack([named, is_right(runner.model, vectors, splits)])


def baseline(settings: dict[str, Any], splits: Splits, caches: Caches) -> np.ndarray:
    job = Job.chosen(load_recipe("dino", settings | {"train.precision": "fp32"}), splits, PROCESSES, caches)
    job.run()
    return classified(job.runner, splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data")
    parser.add_argument("--backbones", nargs="+", default=["resnet18", DINO])
    arguments = parser.parse_args()
    folder = arguments.folder / Path(arguments.data).name
    folder.mkdir(parents=True, exist_ok=True)
    splits = read_splits(load_recipe("dino", {"data.root": arguments.data, "data.drop_copies": False}))
    train_scenes = kept(folder / "train.npy", lambda: find_scenes(splits.train).numbers)
    splits = replace(splits, train=in_scenes(splits.train, train_scenes.tolist()))
    scenes = kept(folder / "test.npy", lambda: scenes_of_queries(splits.test).numbers)

    def against(right: np.ndarray, theirs: np.ndarray) -> str:
        gain = paired_difference(right, theirs, scenes)
        return f"{percent(theirs.mean())}, {100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]"

    rows, token = [], None
    if DINO in arguments.backbones:
        token = kept(folder / "cls.npy", partial(baseline, {"model.pool": "cls"}, splits, Caches()))
    for backbone in arguments.backbones:
        index, caches = folder / f"{backbone}-index", Caches()
        named, right = kept(folder / f"{backbone}.npy", partial(ours, index, arguments.data, backbone, splits))
        model = kr.load_model(index)
        focus = "learned" if model.focus else True
        same = {"model.backbone": backbone, "model.layers": model.backbone.indices, "model.focus": focus}
        chosen = f"{model.backbone.indices}{', token' * model.head.join}, {'learned' if model.focus else 'usual'}"
        row = [backbone, "{} x {}".format(*model.pretrained_cfg["input_size"][1:]), chosen]
        with kr.Index.open(index) as built:
            row.append(percent(built.info()["expected"]["top1"]))
        row += [percent(named.mean()), percent(right.mean())]
        for pool in ("avg", "gem"):
            theirs = kept(
                folder / f"{backbone}-{pool}.npy", partial(baseline, same | {"model.pool": pool}, splits, caches)
            )
            row.append(against(right, theirs))
        rows.append([*row, "" if token is None else against(right, token)])
    header = ["backbone", "input", "layers, focus", "expected", "index", "classifier", "avg, our lead", "gem, our lead"]
    print_table([*header, "DINOv2's class token, our lead"], rows)


if __name__ == "__main__":
    main()
