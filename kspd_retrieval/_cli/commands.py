"""The commands that train, measure and apply a model."""

import shlex
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from .._console import say, warn
from .shared import (
    AS_USUAL,
    Data,
    Device,
    DropCopies,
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
    size_in,
)

if TYPE_CHECKING:
    from .._workflows.predict import Prediction

app = App(
    name="kspd",
    help="Tell near-identical things apart in photographs.\n\nExample: `kspd demo`",
    version=lambda: version("kspd-retrieval"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

_SPLIT_TO_COMPARE = "Use only this split, as if DATA had no others. The pools are measured on images held out from it."
_YOUR_OWN = """
The answers are in {out}/results.html, and the figures and the synthetic views in {out}/evaluation.html.
To do the same with your own pictures, put each class in a sub-folder of photos/, and run:

  kspd index build indexes/photos photos
  kspd index query indexes/photos query.jpg --html results.html

To search the demo's index in your browser:

  {kspd} serve {index}"""


def _own_command() -> str:
    """How to call kspd again. After `make demo` its environment is not on the PATH."""
    return "kspd" if shutil.which("kspd") else f"{shlex.quote(sys.executable)} -m kspd_retrieval"


@app.command
def demo(*, out: str | None = None, device: Device = None) -> None:
    """Recognise look-alike cartons from one picture of each, all of which it draws. It takes a minute.

    Example: `kspd demo --out kspd-demo`

    Args:
        out: A new folder for the results. The default is kspd-demo.
    """
    from .._workflows import demo

    folder = Path(out).expanduser() if out else demo.unused_folder("kspd-demo")
    show(demo.demo(folder, device).as_text())
    index = shlex.quote(str(folder / "index"))
    show(_YOUR_OWN.format(out=folder, kspd=_own_command(), index=index))


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the built-in training recipes, or print every setting of one.

    Example: `kspd recipes cpu > mine.toml`

    Args:
        name: The recipe to print: a built-in name, or a TOML file.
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
    recipe: str,
    /,
    *settings: str,
    out: str,
    start_from: Annotated[str | None, Parameter(name="--from")] = None,
    resume: bool = False,
    device: Device = None,
    reading: Reading = AS_USUAL,
    drop_copies: DropCopies = None,
) -> None:
    """Train a model, and measure it on the test split or on held-out scenes.

    Example: `kspd train cpu data.root=photos --out runs/photos`

    Args:
        recipe: A name that `kspd recipes` lists, or a TOML file.
        settings: Changes to the recipe, as KEY=VALUE. `data.root` names the images.
        out: A new folder for the model, its checkpoints and its report.
        start_from: A run, a saved model or an index to go on from, on new images or classes.
        resume: Continue from the last checkpoint in that folder.
    """
    from .._training import parse_overrides
    from .._workflows.train import train

    overrides = parse_overrides(settings) | reading.as_settings(drop_copies)
    show(train(recipe, overrides, out=out, resume=resume, device=device, start_from=start_from).as_text())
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
    split: Annotated[str | None, Parameter(help="Take the queries from this split, not from test.")] = None,
    device: Device = None,
    json: Json = False,
    reading: Reading = AS_USUAL,
    drop_copies: DropCopies = None,
) -> None:
    """Measure how well a model retrieves and classifies: recall@k, MAP@R and top-1 accuracy.

    Example: `kspd evaluate runs/photos photos/test --gallery photos/train`

    Args:
        gallery: The DATA that the queries search. The default is the train split. If there is no
            train split, the queries search the images of MODEL if that is an index, or else each other.
        protocol: seen or unseen. With unseen, the images of the second half of the classes search each
            other. The default is the protocol that the model was trained with.
    """
    from .._workflows.evaluate import evaluate

    queries = reading.of(data, drop_copies)
    searched = None if gallery is None else reading.of(gallery)
    metrics = evaluate(model, queries, searched, protocol=protocol, rerank=rerank, split=split, device=device)
    if json:
        show_json(metrics)
        say(metrics.basis)
    else:
        show(metrics.as_text())


@app.command
def predict(
    model: Annotated[str, Parameter(help="The folder of a run or a saved model, or hf-hub:ORG/NAME.")],
    data: Data,
    /,
    *more: str,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    html: Html = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Classify images with a trained model, and print their likeliest classes.

    Example: `kspd predict runs/photos new-photos --html predictions.html`

    Args:
        more: More images or folders.
    """
    from .._reports import isolated
    from .._workflows.predict import predict, predictions_page

    write_page = page_writer(html)
    found = predict(model, [reading.of(part) for part in (data, *more)], split, device)
    write_page(lambda: predictions_page(found))
    if json:
        show_json([_prediction_as_json(prediction) for prediction in found])
    else:
        for prediction in found:
            likeliest = [f"{isolated(label)} {chance:.0%}" for label, chance in prediction.classes[:3]]
            show(f"{prediction.path}: {', '.join(likeliest)}")


def _prediction_as_json(prediction: "Prediction") -> dict[str, object]:
    classes = [{"label": label, "probability": chance} for label, chance in prediction.classes]
    return {"path": str(prediction.path), **classes[0], "classes": classes}


@app.command
def compare(
    data: Data,
    /,
    *settings: str,
    pools: str | None = None,
    seeds: int = 3,
    out: str,
    split: Annotated[str | None, Parameter(help=_SPLIT_TO_COMPARE)] = None,
    device: Device = None,
    json: Json = False,
    reading: Reading = AS_USUAL,
    drop_copies: DropCopies = None,
) -> None:
    """Train and measure several pools under the same conditions.

    Repeat the command to continue an interrupted comparison.

    Example: `kspd compare photos train.epochs=0 --pools avg,gem,kspd --out runs/pools`

    Args:
        settings: Changes to the recipe `compare`, as KEY=VALUE. A key that you set is not tuned.
        pools: The pools, separated by commas. The default is avg,gem,kspd, and also cls if the backbone
            has a class token.
        seeds: How many times to train each pool. The table shows the mean and the standard deviation.
        out: A folder for the results and their page.
    """
    from .._reports import LEAD_NOTE, aligned, comparison_table
    from .._training import parse_overrides
    from .._workflows.compare import as_json, compare
    from .._workflows.compare_report import verdict_of

    names = None
    if pools is not None:
        names = list(dict.fromkeys(pools.replace(",", " ").split()))  # Each pool once, in order.
    rows, basis = compare(reading.of(data, drop_copies), split, parse_overrides(settings), names, seeds, out, device)
    if json:
        show_json(as_json(rows))
    else:
        show(aligned(comparison_table(rows)))
        if any(row.leads for row in rows):
            say(LEAD_NOTE)
    say(f"{basis} {verdict_of(rows)}")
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
    """Find wrong labels, duplicates and outliers, and group unlabelled photographs.

    An audit changes none of your files.

    Example: `kspd audit photos --html audit.html`

    Args:
        model: A run, a saved model or a timm backbone's name. The default is a pretrained resnet18.
    """
    from .._workflows.audit import audit
    from .._workflows.audit_report import as_json, as_page, as_text

    write_page = page_writer(html)
    found = audit(reading.of(data), model, split, size_in(image_size), device)
    settings = {"data": found.root.name, "split": split, "model": model or "resnet18", "image size": image_size}
    write_page(lambda: as_page(found, settings))
    if json:
        show_json(as_json(found))
    else:
        show(as_text(found))
        if html is None:
            show("Add --html FILE to see the pictures, or --json to list every finding.")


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

    count = embed(model, reading.of(data), out, split, device)
    say(f"Wrote {count:,} embeddings to {out}.")


@app.command
def export(model: Model, /, *, onnx: str) -> None:
    """Export a model to ONNX, to compute embeddings without torch.

    Example: `kspd export runs/photos --onnx photos.onnx`

    Args:
        onnx: A new file. Its metadata says how to resize and normalise the images.
    """
    from .._embedding import UNFITTED
    from .._models import export_onnx, load_model

    loaded = load_model(model)
    if loaded.is_unfitted:
        warn(UNFITTED)
    export_onnx(loaded, onnx)
    say(f"Wrote {onnx}.")
