"""A plain timm model with random weights, saved so that `local-dir:FOLDER` names it."""

import json

import timm
from safetensors.torch import save_file


def write_backbone(folder, name):
    folder.mkdir(parents=True)
    net = timm.create_model(name)
    config = {"architecture": name, "num_classes": 1000, "pretrained_cfg": net.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return net
