"""Exports a model as one ONNX file, which maps images to embeddings."""

import importlib.util
import json
import logging
import warnings

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from .._errors import KSPDError
from .._files import StrPath, absolute, atomically, require_new_file
from .encoder import Encoder
from .identity import fingerprint
from .model import PooledNet

FORMAT_VERSION = 1


class _Embedding(nn.Module):
    """The module that is exported. It has one input tensor and one output tensor."""

    def __init__(self, model: PooledNet) -> None:
        super().__init__()
        self.encoder = Encoder(model)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder({"images": pixels}, ["embedding"])["embedding"]


def export_onnx(model: PooledNet, file: StrPath) -> None:
    """Write the model to a new ONNX file. This sets the solver of the model's pools to "auto".

    The graph's input `pixels` is (B, 3, H, W) in fp32, for any B. The images must already be
    resized and normalised, as the file's metadata describes. The output is `embedding`.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise KSPDError("Exporting needs onnx and onnxscript. Install them with: pip install 'kspd-retrieval[onnx]'")
    target = absolute(file)
    require_new_file(target)
    config = resolve_model_data_config(model)
    for pool in model.pools:
        if hasattr(pool, "solver"):
            # ONNX has no eigendecomposition. During an export, "auto" uses matrix products.
            pool.solver = "auto"  # type: ignore[assignment]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Embedding(model).eval(),
                (torch.zeros(2, *config["input_size"]),),
                input_names=["pixels"],
                output_names=["embedding"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise KSPDError(
            f"ONNX cannot express {model.backbone.architecture} under the {model.head.pool} pool "
            f"({type(error).__name__}). Serve it with torch, or choose another backbone or pool."
        ) from error
    assert program is not None
    metadata = config | {"format_version": FORMAT_VERSION, "fingerprint": fingerprint(model)}
    for key, value in metadata.items():
        program.model.metadata_props[key] = json.dumps(value)
    with atomically(target) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
