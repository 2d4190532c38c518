"""Several pools under one backbone, budget, search and set of seeds."""

import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from .._console import say
from .._data import Splits, View, as_data, hold_out
from .._distributed import Processes
from .._embedding import Cache
from .._errors import KSPDError, require_choice, require_count
from .._files import StrPath, absolute, write_text
from .._models import resolve_head
from .._pooling import list_pools, pool_options
from .._reports import LEAD_NOTE, SHOWN_METRICS, PoolRow, comparison_page
from .._training import (
    Caches,
    Job,
    Recipe,
    build_model,
    load_recipe,
    read_splits,
    with_data,
    with_overrides,
    without_unreadable,
)
from .folders import claimed
from .leads import outcomes_of, with_leads
from .run_folder import data_fingerprint
from .train import final_evaluation, queries_and_gallery
from .trials import Trial, Trials

_DEFAULT_POOLS = ("avg", "gem", "kspd")
_RATES = ("train.lr", "train.neck_lr", "train.head_lr")


def _alternatives(recipe: Recipe, fixed: Mapping[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """The search, one setting after another. What the user has set is left alone. `recipe` has no "auto" rate."""
    train = recipe.train
    if train.method == "svm":
        return
    if not fixed.keys() & _RATES:
        rates = dict(zip(_RATES, (float(train.lr), train.neck_lr, train.head_lr), strict=True))
        yield [{key: float(f"{rate * factor:.3g}") for key, rate in rates.items()} for factor in (3, 1 / 3)]
    if "train.whitening" not in fixed and recipe.model.embed_dim:
        yield [{"train.whitening": (train.whitening or 1) * factor} for factor in (4, 1 / 4)]
    if not fixed.keys() & {"model.stages", "model.layers"} and recipe.model.pool != "cls":
        yield [{"model.stages": 3 - resolve_head(recipe.model.model_dump()).stages}]


class _Comparison:
    def __init__(
        self, recipe: Recipe, whole: Splits, fixed: Mapping[str, Any], trials: Trials, processes: Processes
    ) -> None:
        self.recipe, self.fixed, self.trials, self.processes = recipe, fixed, trials, processes
        # The figures must not come from the images that the search chose on.
        self.whole = whole if whole.test else Splits(whole.train, [], whole.val)
        self.caches: Caches = {}
        self.rated: dict[str, Recipe] = {}

    def recipe_of(self, pool: str, settings: Mapping[str, Any]) -> Recipe:
        """A pool takes those of the given pool options that it has."""
        base = self.recipe.model_dump()
        options = {key: value for key, value in self.recipe.model.pool_options.items() if key in pool_options(pool)}
        return with_overrides(base | {"model": base["model"] | {"pool": pool, "pool_options": options}}, settings)

    def default_pools(self) -> list[str]:
        backbone = build_model(self.recipe_of("avg", {"model.head": "joined"}), self.whole).backbone
        return ["cls", *_DEFAULT_POOLS] if backbone.token_size else list(_DEFAULT_POOLS)

    def prepare(self, pools: Sequence[str]) -> None:
        """Build each pool's job once, since a mistake in the last pool's settings must not wait for the others' hours.

        `cls` comes last: it needs the least of the backbone, and so can read another pool's cache.
        """
        for pool in sorted(pools, key=lambda pool: pool == "cls"):
            self.rated[pool] = Job(self.recipe_of(pool, {}), self.whole, self.processes, self.caches).recipe

    def search(self, pool: str) -> dict[str, Any]:
        """The settings that validate best. The test split has no part in this."""
        data, best = self.recipe.data, dict[str, Any]()
        splits = hold_out(self.whole, data.protocol, data.val_fraction, self.recipe.train.seed)
        descriptors: dict[int | None, Cache] = {}

        def validate(recipe: Recipe) -> Trial:
            cache = descriptors.setdefault(recipe.model.stages, Cache(self.processes))
            history = Job(recipe, splits, self.processes, self.caches).run(descriptors=cache)
            return {"score": history[-1].get("val score", 0.0) if history else 0.0}

        def score(settings: dict[str, Any]) -> float:
            def validate_aloud(recipe: Recipe) -> Trial:
                trial = validate(recipe)
                tried = " ".join(f"{key}={value}" for key, value in settings.items())
                tried = tried or "the recipe's own settings"
                say(f"Tuning {pool}: it validates at {trial['score']:.1%} with {tried}.")
                return trial

            return self.trials.result("search", self.recipe_of(pool, settings), validate_aloud)["score"]

        for alternatives in _alternatives(self.rated[pool], self.fixed) if splits.val else []:
            best = max([best, *(best | other for other in alternatives)], key=score)
        return best

    def trial(self, recipe: Recipe) -> Trial:
        """With a test split, the images that validated the search train too."""
        data = recipe.data
        splits = hold_out(self.whole, data.protocol, 0 if self.whole.test else data.val_fraction, recipe.train.seed + 1)
        job = Job(recipe, splits, self.processes, self.caches)
        # The frozen front serves every pool, so it counts towards no pool's time.
        job.runner.source.prepare([View(sample.path, flip) for flip in data.flips for sample in splits.train])
        job.runner.source.prepare(
            [View(sample.path) for part in queries_and_gallery(self.whole, splits) for sample in part]
        )
        start = time.perf_counter()
        job.run()
        if (evaluation := final_evaluation(job.runner, self.whole, splits)) is None:
            raise KSPDError(f"{data.root} has too few images of each class to measure. Add more, or a test split.")
        metrics = {key: value for key, value in evaluation.metrics.items() if isinstance(value, float)}
        shown = ", ".join(f"{name} {metrics[name]:.1%}" for name in SHOWN_METRICS if name in metrics)
        say(f"Result for {recipe.model.pool}, seed {recipe.train.seed}: {shown}")
        sizes = {"dim": job.model.embedding_size, "descriptor_dim": sum(job.model.neck.sizes)}
        figures = metrics | {"seconds": time.perf_counter() - start}
        return sizes | {"figures": figures, "outcomes": outcomes_of(evaluation, self.whole.test or self.whole.train)}

    def rows(self, pools: Sequence[str], seeds: int) -> list[PoolRow]:
        trials: dict[str, list[Trial]] = {pool: [] for pool in pools}
        return with_leads([self._row(pool, seeds, trials[pool]) for pool in pools], trials)

    def _row(self, pool: str, seeds: int, trials: list[Trial]) -> PoolRow:
        """It adds each seed's trial to `trials`."""
        settings = self.search(pool)
        for seed in range(self.recipe.train.seed, self.recipe.train.seed + seeds):
            recipe = self.recipe_of(pool, settings | {"train.seed": seed})
            trials.append(self.trials.result("seed", recipe, self.trial))
        values = {name: [trial["figures"][name] for trial in trials] for name in trials[0]["figures"]}
        means = {name: statistics.fmean(figures) for name, figures in values.items()}
        spreads = {name: statistics.stdev(figures) if seeds > 1 else 0.0 for name, figures in values.items()}
        return PoolRow(pool, trials[0]["dim"], trials[0]["descriptor_dim"], means, spreads, settings)


def as_json(rows: Sequence[PoolRow]) -> list[dict[str, Any]]:
    return [
        {"pool": row.pool, "dim": row.dim, "descriptor_dim": row.descriptor_dim, **row.means}
        | {"spread": row.spreads, "settings": row.settings}
        | ({"lead": {name: asdict(lead) for name, lead in row.leads.items()}} if row.leads else {})
        for row in rows
    ]


def compare(
    data: StrPath,
    split: str | None,
    overrides: Mapping[str, Any],
    pools: Sequence[str] | None,
    seeds: int,
    out: StrPath,
    device: str | None,
) -> list[PoolRow]:
    """Writes `compare.html` and `results.json` in `out`. The same call goes on where it stopped.

    With no `pools`, they are `cls` where the backbone has a token, and `avg`, `gem` and `kspd`.
    """
    require_count("--seeds", seeds)
    recipe = load_recipe("compare", with_data(overrides, as_data(data)))
    named = _DEFAULT_POOLS if pools is None else pools
    require_count("The number of --pools", len(named))
    for pool in named:
        require_choice("pool", pool, list_pools())
    for option in recipe.model.pool_options:
        require_choice("option of these pools", option, {name for pool in named for name in pool_options(pool)})
    folder, processes = absolute(out), Processes.launched(device)
    trials = Trials(folder, processes)
    recipe = processes.from_main(lambda: trials.usable_recipe(recipe, overrides))
    comparison = _Comparison(recipe, read_splits(recipe, split), overrides, trials, processes)
    pools = pools or comparison.default_pools()
    comparison.prepare(pools)
    comparison.whole = without_unreadable(comparison.whole, recipe, processes)

    note = (
        f"{recipe.model.backbone} on the {recipe.data.protocol} classes of {absolute(data).name}. Seeds: {seeds}. "
        "The time is that of training and measuring, without the backbone's cached front. "
    )

    def write(rows: Sequence[PoolRow]) -> None:
        write_text(folder / "results.json", json.dumps(as_json(rows), indent=2) + "\n")
        write_text(folder / "compare.html", comparison_page("Pools compared", note + LEAD_NOTE, rows))

    with claimed(folder, processes):
        trials.begin(recipe, data_fingerprint(comparison.whole))
        rows = comparison.rows(pools, seeds)
        processes.from_main(lambda: write(rows))
    return rows
