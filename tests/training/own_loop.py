"""A user's own DDP loop, with timm's optimizer and EMA, and a loss of pytorch-metric-learning."""

import sys

import timm
import torch
from pytorch_metric_learning.losses import MultiSimilarityLoss
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

import kspd_retrieval as kr

torch.distributed.init_process_group("gloo")
assert torch.distributed.get_world_size() == 2
torch.manual_seed(rank := torch.distributed.get_rank())
model = timm.create_model(
    "kspd_net",
    backbone="test_resnet",
    num_classes=2,
    global_pool="kspd",
    drop_rate=0.1,
    drop_path_rate=0.1,
    img_size=64,
)
optimizer = create_optimizer_v2(model, "adamw", 1e-3, weight_decay=0.01, layer_decay=0.8)
parallel = torch.nn.parallel.DistributedDataParallel(model)
ema, targets, losses = ModelEmaV3(model, 0.5), torch.arange(8) % 2, []
images = torch.randn(8, 3, 64, 64) + targets[:, None, None, None]
for _ in range(8):
    logits, embeddings = parallel(images, return_embedding=True)
    loss = torch.nn.functional.cross_entropy(logits, targets) + MultiSimilarityLoss()(embeddings, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    ema.update(model)
    losses.append(loss.item())
assert losses[-1] < losses[0]
if rank == 0:
    kr.save_model(ema, sys.argv[1], classes=["dark", "light"])
torch.distributed.destroy_process_group()
