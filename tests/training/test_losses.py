"""These run under versions 2 and 3 of pytorch-metric-learning."""

import pytest

PAIRS, TRIPLET = "loss.metric.MultiSimilarityLoss", "loss.metric.TripletMarginLoss"
# A distance between maps moves little, so every batch has all the images, and the epochs can be compared.
ALONE = {"loss.softmax": 0, f"{PAIRS}.weight": 0, "train.batch_size": 32, "train.per_class": 8, "data.augment": "none"}
ALONE |= {"train.lr": 1e-4}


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
        *(({"loss.metric.ContrastiveLoss.distance": d, **ALONE}, "ContrastiveLoss") for d in ("mmd", "emd")),
        *(
            ({"model.horde": {"dim": 32, "order": 3, "projections": p}}, "horde")
            for p in ("fixed", "trained", "cascade")
        ),
    ],
    ids=str,
)
def test_each_kind_of_loss_falls(trained, settings, term):
    history = trained(
        {"train.head_epochs": 0, "train.epochs": 6, "train.lr": 1e-3, "train.neck_lr": 1e-3, "train.batch_size": 16}
        | settings
    )[1]
    assert history[-1][term] < history[0][term]
