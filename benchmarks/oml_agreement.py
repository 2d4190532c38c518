"""Our recall@k beside Open Metric Learning's own CMC, for one table of queries and a gallery and the same embeddings.

pip install open-metric-learning   # It asks for NumPy 1, so give it an environment of its own.
python -m benchmarks.oml_agreement DATA [--model resnet18] [--images 400]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from oml.datasets import ImageQueryGalleryLabeledDataset
from oml.metrics import calc_retrieval_metrics_rr
from oml.retrieval import RetrievalResults

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from kspd_retrieval._data import classes_of, read_data
from kspd_retrieval._embedding import some_of
from kspd_retrieval._workflows.embed import embed

RANKS = (1, 2, 4, 5, 8, 10)


def table_of(data: str, count: int) -> pd.DataFrame:
    """Return a table whose images take turns to be a query, a gallery image, or both."""
    samples = sorted(some_of(read_data(data).samples, count), key=lambda sample: sample.label)
    classes, turns = classes_of(samples), np.arange(len(samples)) % 3
    # Such a query has nothing to find. We leave it out, and Open Metric Learning counts it as a miss.
    in_gallery = Counter(sample.label for sample, turn in zip(samples, turns, strict=True) if turn)
    turns[[in_gallery[sample.label] < 2 for sample in samples]] = 1
    columns = {"path": [str(s.path) for s in samples], "label": [classes.index(s.label) for s in samples]}
    return pd.DataFrame(columns | {"split": "validation", "is_query": turns != 1, "is_gallery": turns != 0})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--images", type=int, default=400)
    arguments = parser.parse_args()
    model, table = kr.load_model(arguments.model), table_of(arguments.data, arguments.images)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(file := Path(folder, "df.csv"), index=False)
        ours = kr.evaluate(model, file)
        embed(model, file, Path(folder, "vectors.npz"), None, None)
        with np.load(Path(folder, "vectors.npz")) as arrays:
            vectors = torch.from_numpy(arrays["embeddings"])
    results = RetrievalResults.from_embeddings(vectors, ImageQueryGalleryLabeledDataset(table), n_items=max(RANKS))
    theirs = calc_retrieval_metrics_rr(results, cmc_top_k=RANKS, map_top_k=(), precision_top_k=())["cmc"]
    rows = [[k, f"{ours[f'recall@{k}']:.6f}", f"{float(theirs[k]):.6f}"] for k in RANKS]
    print_table([f"k, for {ours['queries']} queries", "ours", "Open Metric Learning"], rows)


if __name__ == "__main__":
    main()
