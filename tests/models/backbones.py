"""Plain timm models with random weights."""

import json

import timm
from safetensors.torch import save_file

# The same kinds of layer, with fewer weights to draw. kspd discards VGG's classifier, which has 120 million.
_SLIM = {
    "vgg": {"mlp_ratio": 1 / 512},
    "swin_tiny": {"embed_dim": 24, "depths": [2, 2, 2, 2]},
    "vit_tiny": {"depth": 4},
}


def slim(name):
    """Arguments of `timm.create_model` that make this backbone quick to build."""
    return next((arguments for family, arguments in _SLIM.items() if name.startswith(family)), {})


def write_backbone(folder, name):
    """Save a model so that `local-dir:FOLDER` names it."""
    folder.mkdir(parents=True)
    net = timm.create_model(name, **slim(name))
    config = {"architecture": name, "num_classes": 1000, "pretrained_cfg": net.pretrained_cfg}
    config["model_args"] = slim(name)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return net
