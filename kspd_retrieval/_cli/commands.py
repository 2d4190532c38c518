"""The commands that train, measure and apply a model."""

import shlex
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from cyclopts import App, Parameter

from .._console import say
from .shared import (
    AS_USUAL,
    Data,
    Device,
    Html,
    ImageSize,
    Json,
    Model,
    Reading,
    Rerank,
    Split,
    page_writer,
    show,
    show_json,
    show_metrics,
)

app = App(
    name="kspd",
    help="Tell near-identical things apart in photographs.\n\nExample: `kspd demo`",
    version=lambda: version("kspd-retrieval"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

_YOUR_OWN = """
Open {out}/results.html for the search, and {out}/run/report.html for the training.
To do the same with your own photographs, in one sub-folder for each class:

  kspd train cpu data.root=photos --out runs/photos
  kspd index build indexes/photos photos --model runs/photos
  kspd index query indexes/photos query.jpg --html results.html

To search the demo's index in your browser, and to teach it:

  {kspd} serve {index}"""


def _own_command() -> str:
    """How to call kspd again. After `make demo` its environment is not on the PATH."""
    return "kspd" if shutil.which("kspd") else f"{shlex.quote(sys.executable)} -m kspd_retrieval"


@app.command
def demo(*, out: str | None = None, device: Device = None) -> None:
    """Train, measure, index and search on bundled photographs, in a minute or two.

    Example: `kspd demo --out kspd-demo`

    Args:
        out: A new folder. The default is kspd-demo.
    """
    from .._workflows import demo

    folder = Path(out).expanduser() if out else demo.unused_folder("kspd-demo")
    show_metrics(demo.demo(folder, device))
    show(_YOUR_OWN.format(out=folder, kspd=_own_command(), index=shlex.quote(str(folder / "index"))))


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the recipes, or print one with all that it extends.

    Example: `kspd recipes cpu > mine.toml`

    Args:
        name: A shipped recipe, or a TOML file.
    """
    from .._files import shipped
    from .._reports import aligned
    from .._training import as_toml, load_recipe

    if name is None:
        show(aligned([[name, load_recipe(name).description] for name in shipped("recipes")]))
    else:
        show(as_toml(load_recipe(name)).rstrip())


@app.command(name="data")
def inspect_data(data: Data, /, *, json: Json = False, reading: Reading = AS_USUAL) -> None:
    """Show how DATA is read: its splits, classes, columns and problems.

    Example: `kspd data photos`
    """
    from .._workflows.inspect_data import as_text, inspect_data

    facts = inspect_data(reading.of(data))
    if json:
        show_json(facts)
    else:
        show(as_text(facts))


@app.command
def train(
    recipe: str, /, *settings: str, out: str, resume: bool = False, device: Device = None, reading: Reading = AS_USUAL
) -> None:
    """Train a model, and measure it on the test split.

    Example: `kspd train cpu data.root=photos --out runs/photos`

    Args:
        recipe: A name from `kspd recipes`, or a TOML file.
        settings: KEY=VALUE, for any key that `kspd recipes NAME` prints.
        out: A new folder for the run.
        resume: Go on from the last checkpoint in that folder.
    """
    from .._training import parse_overrides
    from .._workflows.train import train

    show_metrics(
        train(recipe, parse_overrides(settings) | reading.as_settings(), out=out, resume=resume, device=device)
    )
    say(f"The model is in {out}, and its report is {Path(out, 'report.html')}.")


@app.command
def evaluate(
    model: Model,
    data: Data,
    /,
    *,
    gallery: str | None = None,
    protocol: str | None = None,
    rerank: Rerank = None,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    reading: Reading = AS_USUAL,
) -> None:
    """Measure recall@k, MAP@R and top-1.

    Example: `kspd evaluate runs/photos photos/test --gallery photos/train`

    Args:
        gallery: The DATA to search. The default is the train split, or else MODEL's images if it is an index, or
            else DATA itself.
        protocol: seen, or unseen for the second half of the classes. The default is the run's own.
    """
    from .._workflows.evaluate import evaluate

    searched = None if gallery is None else reading.of(gallery)
    metrics = evaluate(model, reading.of(data), searched, protocol=protocol, rerank=rerank, split=split, device=device)
    (show_json if json else show_metrics)(metrics)


@app.command
def predict(
    model: Model,
    data: Data,
    /,
    *more: str,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    html: Html = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Name the likeliest classes of one image or many.

    Example: `kspd predict runs/photos new-photos --html predictions.html`

    Args:
        more: Further images or folders.
    """
    from .._workflows.predict import predict, predictions_page

    write_page = page_writer(html)
    found = predict(model, [reading.of(part) for part in (data, *more)], split, device)
    write_page(lambda: predictions_page(found))
    if json:
        classes = [[{"label": name, "probability": chance} for name, chance in p.classes] for p in found]
        show_json([{"path": str(p.path), **c[0], "classes": c} for p, c in zip(found, classes, strict=True)])
    else:
        show("\n".join(f"{p.path}: " + ", ".join(f"{n} {chance:.0%}" for n, chance in p.classes[:3]) for p in found))


@app.command
def compare(
    data: Data,
    /,
    *settings: str,
    pools: str | None = None,
    seeds: int = 3,
    out: str,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    reading: Reading = AS_USUAL,
) -> None:
    """Train and measure several pools under one budget. The same command goes on where it stopped.

    Example: `kspd compare photos train.epochs=0 --pools avg,gem,kspd --out runs/pools`

    Args:
        settings: KEY=VALUE, on top of the recipe `compare`. A key that is set here is not searched.
        pools: Names, with commas between them. The default is avg,gem,kspd, and cls where the backbone has a token.
        seeds: How many runs each pool's mean and spread come from.
        out: A folder for the results and their page.
    """
    from .._reports import LEAD_NOTE, aligned, comparison_table
    from .._training import parse_overrides
    from .._workflows.compare import as_json, compare

    names = None if pools is None else list(dict.fromkeys(pools.replace(",", " ").split()))
    rows = compare(reading.of(data), split, parse_overrides(settings), names, seeds, out, device)
    if json:
        show_json(as_json(rows))
    else:
        show(aligned(comparison_table(rows)))
        if any(row.leads for row in rows):
            say(LEAD_NOTE)
    say(f"The page is {Path(out, 'compare.html')}.")


@app.command
def audit(
    data: Data,
    /,
    *,
    model: str | None = None,
    split: Split = None,
    device: Device = None,
    image_size: ImageSize = None,
    json: Json = False,
    html: Html = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Find likely wrong labels, duplicates and outliers, and group unlabelled photographs. No file is changed.

    Example: `kspd audit photos --html audit.html`

    Args:
        model: A run, a saved model or a timm backbone's name. The default is resnet18, with no training.
    """
    from .._workflows.audit import audit
    from .._workflows.audit_report import as_json, as_page, as_text

    write_page = page_writer(html)
    found = audit(reading.of(data), model, split, image_size, device)
    write_page(lambda: as_page(found))
    if json:
        show_json(as_json(found))
    else:
        show(as_text(found))


@app.command
def embed(
    model: Model, data: Data, /, *, out: str, split: Split = None, device: Device = None, reading: Reading = AS_USUAL
) -> None:
    """Write the images' embeddings, paths and labels to a NumPy archive.

    Example: `kspd embed runs/photos photos --out photos.npz`

    Args:
        out: A new .npz file.
    """
    from .._workflows.embed import embed

    say(f"Wrote {embed(model, reading.of(data), out, split, device):,} embeddings to {out}.")


@app.command
def export(model: Model, /, *, onnx: str) -> None:
    """Write the model, from pixels to embedding, for serving without torch.

    Example: `kspd export runs/photos --onnx photos.onnx`

    Args:
        onnx: A new file. Its metadata says how to prepare the pixels.
    """
    from .._models import export_onnx, load_model

    export_onnx(load_model(model), onnx)
    say(f"Wrote {onnx}.")
