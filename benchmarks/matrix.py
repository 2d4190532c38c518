"""The matrix square root, forward and backward, against its peers. It needs torch and timm alone.

python -m benchmarks.matrix PHOTOS [--device cuda]
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor

import kspd_retrieval as kr
from benchmarks.measuring import interleaved, peak_megabytes, print_table

BATCH, SIZE = 20, 448
Root = Callable[[Tensor], Tensor]


def shifted(K: Tensor) -> Tensor:
    """The peers get the shift that ours applies, so all compute one function."""
    return K + 1e-3 * K.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] * torch.eye(K.shape[1], device=K.device)


def through_eigh(K: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(shifted(K))
    return (vectors * values.sqrt()[:, None]) @ vectors.mT


def newton_schulz(K: Tensor, steps: int) -> Tensor:
    """The coupled iteration, with no product by the identity in its first step, and no Z in its last."""
    A, identity = shifted(K), torch.eye(K.shape[1], device=K.device)
    trace = A.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    Y = A / trace
    Z = 1.5 * identity - 0.5 * Y
    Y = Y @ Z
    for step in range(1, steps):
        T = torch.baddbmm(identity, Z, Y, beta=1.5, alpha=-0.5)
        Y, Z = Y @ T, T @ Z if step < steps - 1 else Z
    return Y * trace.sqrt()


def roots(device: torch.device) -> dict[str, Root]:
    """On a GPU, `auto` is the fused solver unless a warning says otherwise."""
    solvers = ("eigh", "matmul") if device.type == "cpu" else ("auto", "matmul", "eigh")
    found = {f"ours, {solver}": partial(kr.matrix_power, alpha=0.5, solver=solver) for solver in solvers}
    found |= {"autograd through eigh": through_eigh}
    found |= {f"Newton-Schulz, {steps} steps": partial(newton_schulz, steps=steps) for steps in (5, 15)}
    if importlib.util.find_spec("spd_learn") is None:
        print("Missing peer: spd-learn (pip install spd_learn).")
        return found
    from spd_learn.functional import matrix_sqrt

    return found | {"spd-learn": lambda K: matrix_sqrt.apply(shifted(K))}


def real_maps(photos: Path, pretrained: bool) -> list[Tensor]:
    """ResNet-18's last two maps, of 256 and 512 channels, and 128 maps of the default head's 128 channels."""
    net = timm.create_model("resnet18", pretrained=pretrained, features_only=True, out_indices=(3, 4)).eval()
    files, transform = sorted(photos.rglob("*.jpg")), timm.data.create_transform(SIZE)
    images = [transform(Image.open(files[i * len(files) // BATCH]).convert("RGB")) for i in range(BATCH)]
    with torch.no_grad():
        earlier, last = net(torch.stack(images))
    return [torch.cat([*earlier[:, :, ::2, ::2].split(128, 1), *last.split(128, 1)] * 2)[:128], earlier, last]


def kernels(maps: Tensor) -> Tensor:
    with torch.no_grad():
        return kr.KSPDPool(maps.shape[1]).to(maps.device).matrix(torch.nn.functional.normalize(maps.flatten(2), dim=2))


def both_passes(function: Root, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    value = function(x)
    value.backward(weights.to(value.dtype))
    return value.detach(), x.grad


def errors(function: Root, exact: Root, K: Tensor, weights: Tensor) -> list[float]:
    """Return the worst matrix's relative Frobenius error, in the value and in the gradient's symmetric part."""
    pairs = zip(both_passes(function, K, weights), both_passes(exact, K.double(), weights), strict=True)
    return [(((a + a.mT) / 2 - b).norm(dim=(1, 2)) / b.norm(dim=(1, 2))).max().item() for a, b in pairs]


def against_peers(maps: Tensor, rounds: int) -> Iterator[list[object]]:
    K, device, peers = kernels(maps), maps.device, roots(maps.device)
    weights = torch.randn_like(K)
    weights = weights + weights.mT
    work = {name: partial(both_passes, root, K, weights) for name, root in peers.items()}
    pool = kr.KSPDPool(maps.shape[1]).to(device)
    work["the whole KSPDPool"] = partial(both_passes, pool, maps, torch.randn(len(K), pool.out_features, device=device))
    memory = {name: peak_megabytes(one, device) for name, one in work.items()}
    times = interleaved(work, rounds, device)
    ours = next(iter(times.values()))
    for name, time in times.items():
        wrong = (
            [f"{e:.0e}" for e in errors(peers[name], peers["ours, eigh"], K, weights)] if name in peers else ["", ""]
        )
        yield [name, f"{1000 * time:.2f}", f"{time / ours:.2f}", f"{memory[name]:.0f}", *wrong]


def ladder_errors(K: Tensor) -> Iterator[list[object]]:
    weights, solver = torch.randn_like(K), "auto" if K.is_cuda else "matmul"
    for alpha in (0.1, 0.25, 0.5, 0.75, 1.0, None):
        function = kr.matrix_log if alpha is None else partial(kr.matrix_power, alpha=alpha)
        found = errors(partial(function, solver=solver), partial(function, solver="eigh"), K, weights)
        yield [alpha or "log", *(f"{error:.1e}" for error in found)]


def share_of_a_vgg_step(device: torch.device, rounds: int) -> float:
    model = timm.create_model("kspd_vgg16", num_classes=200, embed_dim=0).to(device, memory_format=torch.channels_last)
    x = torch.randn(BATCH, 3, SIZE, SIZE, device=device)
    K = kernels(model.forward_features(x))

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(x)
        logits.sum().backward()

    times = interleaved({"step": step, "root": partial(both_passes, roots(device)["ours, auto"], K, K)}, rounds, device)
    return times["root"] / times["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--random-weights", action="store_true", help="for a machine that cannot download any")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True  # For Newton-Schulz, as its users run it. Ours keep their precision.
    for maps in real_maps(arguments.photos, not arguments.random_weights):
        maps = maps.to(arguments.device)
        header = [f"{len(maps)} of d = {maps.shape[1]}", "ms", "times ours", "peak MB", "value error", "gradient error"]
        print_table(header, against_peers(maps, arguments.rounds))
    print_table(["the GPU's solver, at α", "value error", "gradient error"], ladder_errors(kernels(maps[::4])))
    if arguments.device.type == "cuda":
        print(f"\nThe root is {share_of_a_vgg_step(arguments.device, arguments.rounds):.0%} of a VGG-16 step.")


if __name__ == "__main__":
    main()
