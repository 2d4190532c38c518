"""Plants faults in a train split, and counts how many `kspd audit` finds.

python -m benchmarks.audit DATA STRANGERS

5% of the labels are swapped at random, 40 altered copies are added, and 10 photographs from the folder STRANGERS.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.measuring import print_table
from kspd_retrieval._data import Sample, read_data, read_image
from kspd_retrieval._embedding import some_of
from kspd_retrieval._workflows.audit import audit
from kspd_retrieval._workflows.audit_report import as_json

SWAPPED, COPIES, STRANGERS = 0.05, 10, 10
ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "compressed again": lambda image: image,
    "half the size": lambda image: image.reduce(2),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "trimmed by 5%": lambda image: image.crop((image.width // 20, image.height // 20, *image.size)),
}


def with_swapped_labels(samples: list[Sample]) -> list[Sample]:
    """The first 5% get another class's label."""
    rng, classes = np.random.default_rng(0), {sample.label for sample in samples}
    swapped = [Sample(s.path, rng.choice(sorted(classes - {s.label}))) for s in samples[: int(SWAPPED * len(samples))]]
    return swapped + samples[len(swapped) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("strangers")
    arguments = parser.parse_args()
    samples = list(read_data(arguments.data, "train").samples)
    samples = some_of(samples, len(samples))
    listed = with_swapped_labels(samples)
    swapped = {str(new.path) for old, new in zip(samples, listed, strict=True) if old.label != new.label}
    strangers = [Sample(sample.path) for sample in some_of(read_data(arguments.strangers).samples, STRANGERS)]

    with tempfile.TemporaryDirectory() as folder:
        copies: dict[str, list[set[str]]] = {kind: [] for kind in ALTERATIONS}
        for number, kind in enumerate([*ALTERATIONS] * COPIES):
            original, copy = samples[-1 - number], Path(folder, f"{number}.jpg")
            ALTERATIONS[kind](read_image(original.path)).save(copy, quality=60)
            listed.append(Sample(copy, original.label))
            copies[kind].append({str(original.path), str(copy)})
        with Path(folder, "table.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([("path", "label"), *((s.path, s.label) for s in listed + strangers)])
        found = as_json(audit(Path(folder, "table.csv"), None, None, None, None))

    first = {suspect["path"] for suspect in found["mislabelled"][: len(swapped)]}
    sets, planted = [set(paths) for paths in found["duplicates"]], [pair for kind in copies.values() for pair in kind]
    odd = {str(sample.path) for sample in strangers} & set(found["outliers"])
    rows = [["swapped labels, among as many first suspects", len(swapped), len(first & swapped)]]
    rows += [[f"copies: {kind}", COPIES, sum(any(pair <= s for s in sets) for pair in copies[kind])] for kind in copies]
    rows += [["other sets of duplicates", "", sum(not any(pair <= s for pair in planted) for s in sets)]]
    rows += [["strangers, as outliers", STRANGERS, len(odd)], ["other outliers", "", len(found["outliers"]) - len(odd)]]
    print_table(["fault", "planted", "found"], rows)


if __name__ == "__main__":
    main()
