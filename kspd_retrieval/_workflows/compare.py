"""`kspd compare`: training several pools with the same backbone, budget and seeds.

Each pool first gets the same small search for its settings, on a validation split. It is then
trained and measured once for each seed. Every such training is a trial (see `trials.py`), so an
interrupted comparison continues with the trials that are missing.
"""

import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from .._console import recording_warnings, say
from .._data import Splits, View, as_data, hold_out, in_scenes, scene_numbers, scenes_of_queries
from .._distributed import Processes
from .._embedding import Cache
from .._errors import KSPDError, require_choice, require_count
from .._files import StrPath, absolute, write_text
from .._models import resolve_head
from .._pooling import list_pools, pool_options
from .._reports import SHOWN_METRICS, PoolRow, counted
from .._training import (
    Caches,
    Job,
    Recipe,
    as_toml,
    build_model,
    choice_for,
    load_recipe,
    read_splits,
    scenes_of_training,
    with_data,
    with_overrides,
    without_unreadable,
)
from .compare_report import as_page
from .folders import claimed
from .leads import measured_in, outcomes_of, with_leads
from .measuring import warn_of_shared_scenes
from .run_folder import data_fingerprint
from .train import final_evaluation, queries_and_gallery
from .trials import Trial, Trials

_DEFAULT_POOLS = ("avg", "gem", "kspd")
_RATES = ("train.lr", "train.neck_lr", "train.head_lr")


def _alternatives(recipe: Recipe, fixed: Mapping[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Yield the settings to try, as one list of alternatives for each round of the search.

    The rounds vary the learning rates, the whitening, and whether one stage is pooled or two,
    unless the fit chooses that itself.

    Args:
        recipe: The starting point. It must have no "auto" rate.
        fixed: The user's overrides, which the search leaves alone.
    """
    train = recipe.train
    if train.method == "svm":
        return
    if not fixed.keys() & _RATES and recipe.has_epochs:
        yield [_scaled_rates(recipe, 3), _scaled_rates(recipe, 1 / 3)]
    if "train.whitening" not in fixed and recipe.model.embed_dim:
        whitening = train.whitening or 1
        yield [{"train.whitening": whitening * factor} for factor in (4, 1 / 4)]
    is_settled = recipe.model.freedom.layers or fixed.keys() & {"model.stages", "model.layers"}
    if not is_settled and recipe.model.pool != "cls":
        stages = resolve_head(recipe.model.settings).stages
        yield [{"model.stages": 3 - stages}]  # One in place of two, or two in place of one.


def _scaled_rates(recipe: Recipe, factor: float) -> dict[str, Any]:
    """Overrides that multiply the three learning rates by `factor`, to three significant digits."""
    rates = (float(recipe.train.lr), recipe.train.neck_lr, recipe.train.head_lr)
    return {key: float(f"{rate * factor:.3g}") for key, rate in zip(_RATES, rates, strict=True)}


class _Comparison:
    """The work of one call of `compare`.

    Attributes:
        whole: The splits, before any validation images are held out of the training split.
        fixed: The user's overrides.
        caches: The frozen backbone's outputs, which all trials share.
        resolved: For each pool, its recipe with a number in place of each "auto" rate.
    """

    def __init__(
        self,
        recipe: Recipe,
        whole: Splits,
        fixed: Mapping[str, Any],
        trials: Trials,
        processes: Processes,
    ) -> None:
        if recipe.train.start_from:
            raise KSPDError("Every pool starts from the same plain backbone. Leave out train.start_from.")
        self.recipe = recipe
        self.fixed = fixed
        self.trials = trials
        self.processes = processes
        # The results must not come from the images that guide the search. So if there is no test
        # split, the validation split takes its place.
        self.whole = whole if whole.test else Splits(whole.train, [], whole.val)
        self.caches = Caches()
        self.resolved: dict[str, Recipe] = {}

    def recipe_of(self, pool: str, settings: Mapping[str, Any]) -> Recipe:
        """The recipe with this pool and these settings. Options that the pool lacks are dropped."""
        given = self.recipe.model.pool_options
        options = {key: value for key, value in given.items() if key in pool_options(pool)}
        base = self.recipe.model_dump()
        base["model"] |= {"pool": pool, "pool_options": options}
        return with_overrides(base, settings)

    def default_pools(self) -> list[str]:
        recipe = self.recipe_of("avg", {"model.head": "joined"})
        if build_model(recipe, self.whole).backbone.token_size:
            return ["cls", *_DEFAULT_POOLS]
        return list(_DEFAULT_POOLS)

    def prepare(self, pools: Sequence[str]) -> None:
        """Build each pool's job once, so that a mistake in any pool's settings shows at once.

        `cls` comes last, because it needs the fewest of the backbone's outputs, and so can reuse
        another pool's cache.
        """
        for pool in sorted(pools, key=lambda pool: pool == "cls"):
            recipe = self.recipe_of(pool, {})
            self.resolved[pool] = Job(recipe, self.whole, self.processes, self.caches).recipe

    def search(self, pool: str) -> dict[str, Any]:
        """Returns the overrides with which the pool validates best. The test split is not used."""
        data = self.recipe.data
        splits = hold_out(self.whole, data.protocol, data.val_fraction, self.recipe.train.seed)
        if not splits.val:
            return {}
        # Trials that pool the same number of stages start from the same descriptors.
        descriptors: dict[int | None, Cache] = {}

        def score(settings: dict[str, Any]) -> float:
            def validate(recipe: Recipe) -> Trial:
                cache = descriptors.setdefault(recipe.model.stages, Cache(self.processes))
                job = Job.chosen(recipe, splits, self.processes, self.caches)
                history = job.run(descriptors=cache)
                last_score = history[-1].get("val score", 0.0) if history else job.validation_score()
                tried = " ".join(f"{key}={value}" for key, value in settings.items())
                tried = tried or "the starting settings"
                say(f"Tuning {pool}: it validates at {last_score:.1%} with {tried}.")
                return {"score": last_score}

            return self.trials.result("search", self.recipe_of(pool, settings), validate)["score"]

        best: dict[str, Any] = {}
        for alternatives in _alternatives(self.resolved[pool], self.fixed):
            candidates = [best | alternative for alternative in alternatives]
            best = max([best, *candidates], key=score)  # In a tie, the earlier settings stay.
        return best

    def train_and_measure(self, recipe: Recipe) -> Trial:
        """One seed's trial. With a test split, it also trains on the search's validation images."""
        data = recipe.data
        val_fraction = 0 if self.whole.test else data.val_fraction
        splits = hold_out(self.whole, data.protocol, val_fraction, recipe.train.seed + 1)
        choice = choice_for(recipe, splits, self.processes, self.caches)
        if recipe.train.seed == self.recipe.train.seed:
            choice.announce()
        job = Job(recipe, splits, self.processes, self.caches, choice=choice)
        self._fill_backbone_cache(job)

        start = time.perf_counter()
        job.run()
        evaluation = final_evaluation(job.runner, self.whole, splits)
        if evaluation is None:
            raise KSPDError(
                f"{data.root} has too few images of each class to measure. Add more images, or a test split."
            )
        # The counts among the metrics are integers, and are left out.
        metrics = {key: value for key, value in evaluation.metrics.items() if isinstance(value, float)}
        shown = [f"{name} {metrics[name]:.1%}" for name in SHOWN_METRICS if name in metrics]
        say(f"Result for {recipe.model.pool}, seed {recipe.train.seed}: {', '.join(shown)}")
        return {
            "dim": job.model.embedding_size,
            "descriptor_dim": sum(job.model.neck.sizes),
            "figures": metrics | {"seconds": time.perf_counter() - start},
            "outcomes": outcomes_of(evaluation, self.whole.test or self.whole.train),
        }

    def _fill_backbone_cache(self, job: Job) -> None:
        """Run the frozen layers in advance. They serve every pool, so no pool is timed for them."""
        paths = [sample.path for sample in job.splits.train]
        flips = job.recipe.data.flips
        job.runner.source.prepare([View(path, flip) for flip in flips for path in paths])
        queries, gallery = queries_and_gallery(self.whole, job.splits)
        job.runner.source.prepare([View(sample.path) for sample in (*queries, *gallery)])

    def rows(self, pools: Sequence[str], seeds: int) -> tuple[list[PoolRow], str]:
        """Search, train and measure each pool. Return a row of results for each, and what they were measured on."""
        first_seed = self.recipe.train.seed
        rows = []
        trials: dict[str, list[Trial]] = {}
        for pool in pools:
            settings = self.search(pool)
            trials[pool] = []
            for seed in range(first_seed, first_seed + seeds):
                recipe = self.recipe_of(pool, settings | {"train.seed": seed})
                trials[pool].append(self.trials.result("seed", recipe, self.train_and_measure))
            rows.append(_summarise(pool, settings, trials[pool]))

        train, test = self.whole.train, self.whole.test
        scenes = self.processes.from_main(scenes_of_queries, test).numbers if test else scene_numbers(train)
        measured = scenes[measured_in(trials[pools[0]], len(scenes))]
        kind = "test images" if test else "held-out images"
        classes = "the training classes" if self.recipe.data.protocol == "seen" else "classes that training never saw"
        basis = f"Measured on {counted(len(measured), len(set(measured)), f'{kind} of {classes}')}."
        return with_leads(rows, trials, scenes), basis


def _summarise(pool: str, settings: Mapping[str, Any], trials: Sequence[Trial]) -> PoolRow:
    """The mean and the standard deviation of each figure, over one pool's seeds."""
    first = trials[0]
    means = {}
    spreads = {}
    for name in first["figures"]:
        values = [trial["figures"][name] for trial in trials]
        means[name] = statistics.fmean(values)
        spreads[name] = statistics.stdev(values) if len(values) > 1 else 0.0
    return PoolRow(pool, first["dim"], first["descriptor_dim"], means, spreads, settings)


def as_json(rows: Sequence[PoolRow]) -> list[dict[str, Any]]:
    entries = []
    for row in rows:
        entry: dict[str, Any] = {
            "pool": row.pool,
            "dim": row.dim,
            "descriptor_dim": row.descriptor_dim,
            **row.means,
            "spread": row.spreads,
            "settings": row.settings,
        }
        if row.intervals:
            entry["intervals"] = {name: [each.low, each.high] for name, each in row.intervals.items()}
        if row.leads:
            entry["lead"] = {name: asdict(lead) for name, lead in row.leads.items()}
        entries.append(entry)
    return entries


@recording_warnings()
def compare(
    data: StrPath,
    split: str | None,
    overrides: Mapping[str, Any],
    pools: Sequence[str] | None,
    seeds: int,
    out: StrPath,
    device: str | None,
) -> tuple[list[PoolRow], str]:
    """Compare pools, write `compare.html` and `results.json` in `out`, and return what `_Comparison.rows` does.

    If it is interrupted, the same call continues where it stopped.

    Args:
        overrides: Recipe keys, on top of the recipe `compare`. The search leaves them alone.
        pools: The pools' names. None means `avg`, `gem` and `kspd`, and also `cls` if the backbone
            has a class token.
        seeds: How many times each pool is trained and measured.
    """
    require_count("--seeds", seeds)
    given = with_data(overrides, as_data(data))
    recipe = load_recipe("compare", given)
    named = _DEFAULT_POOLS if pools is None else pools
    require_count("The number of --pools", len(named))
    for pool in named:
        require_choice("pool", pool, list_pools())
    for option in recipe.model.pool_options:
        known_options = {name for pool in named for name in pool_options(pool)}
        require_choice("option of these pools", option, known_options)

    folder = absolute(out)
    processes = Processes.launched(device)
    trials = Trials(folder, given, processes)
    recipe = processes.from_main(lambda: trials.usable_recipe(recipe))
    comparison = _Comparison(recipe, read_splits(recipe, split), overrides, trials, processes)
    pools = pools or comparison.default_pools()
    comparison.prepare(pools)
    whole = without_unreadable(comparison.whole, recipe, processes)
    found = scenes_of_training(whole, processes).numbers.tolist()
    processes.from_main(warn_of_shared_scenes, whole.test, whole.train, "test images")

    def write(rows: Sequence[PoolRow], basis: str) -> None:
        write_text(folder / "results.json", json.dumps(as_json(rows), indent=2) + "\n")
        about = f"Backbone: {recipe.model.backbone}. Data: {absolute(data).name}. Runs of each pool: {seeds}. {basis}"
        write_text(folder / "compare.html", as_page(rows, about, as_toml(recipe)))

    with claimed(folder, processes):
        scenes = trials.begin(recipe, data_fingerprint(whole), found)
        comparison.whole = replace(whole, train=in_scenes(whole.train, scenes))
        rows, basis = comparison.rows(pools, seeds)
        processes.from_main(write, rows, basis)
    return rows, basis
