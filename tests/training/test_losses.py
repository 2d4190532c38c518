"""These run under versions 2 and 3 of pytorch-metric-learning."""

import pytest

PAIRS, TRIPLET = "loss.metric.MultiSimilarityLoss", "loss.metric.TripletMarginLoss"


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ({f"{PAIRS}.memory": 16}, "MultiSimilarityLoss"),
        ({"loss.metric.ProxyAnchorLoss.weight": 0.5}, "ProxyAnchorLoss"),
        ({"loss.metric.ArcFaceLoss.options.margin": 10, "train.precision": "bf16"}, "ArcFaceLoss"),
        (
            {f"{TRIPLET}.miner": "BatchHardMiner", f"{TRIPLET}.options.margin": 1.5, "data.augment": "crop"},
            "TripletMarginLoss",
        ),
        *(
            ({"loss.metric.ContrastiveLoss.distance": d, "loss.softmax": 0, f"{PAIRS}.weight": 0}, "ContrastiveLoss")
            for d in ("mmd", "emd")
        ),
        *(
            ({"model.horde": {"dim": 32, "order": 3, "projections": p}}, "horde")
            for p in ("fixed", "trained", "cascade")
        ),
    ],
    ids=str,
)
def test_each_kind_of_loss_falls(trained, settings, term):
    # Every batch has all the images, so that the epochs' losses can be compared.
    steps = {"train.head_epochs": 0, "train.epochs": 8, "train.batch_size": 32, "data.augment": "none"}
    _, history = trained(steps | {"train.lr": 1e-3, "train.neck_lr": 1e-3} | settings)
    assert history[-1][term] < history[0][term]
