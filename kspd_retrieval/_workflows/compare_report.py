"""Presenting a comparison: its verdict in words, and `compare.html`."""

from collections.abc import Sequence

from .._reports import LEAD_NOTE, SHOWN_METRICS, PoolRow, Section, comparison_table, meaning_of, sections_page


def verdict_of(rows: Sequence[PoolRow]) -> str:
    """Say which pool did best in the first metric, and which leads are more than chance."""
    name = next(name for name in SHOWN_METRICS if name in rows[0].means)
    best = max(rows, key=lambda row: row.means[name])
    sentences = [f"{best.pool} has the highest {name}, {best.means[name]:.1%}."]
    for row in rows:
        if lead := row.leads.get(name):
            if lead.low > 0:
                sentences.append(f"{row.pool} is clearly ahead of {lead.over}, by {100 * lead.mean:.1f} points.")
            elif lead.high < 0:
                sentences.append(f"{row.pool} is clearly behind {lead.over}, by {-100 * lead.mean:.1f} points.")
            else:
                sentences.append(f"These images cannot tell {row.pool} from {lead.over}: the difference may be chance.")
    return " ".join(sentences)


def as_page(rows: Sequence[PoolRow], basis: str, recipe: str) -> str:
    from .._reports import plots

    names = [name for name in SHOWN_METRICS if name in rows[0].means]
    about_table = "The seconds count neither tuning, nor the backbone's frozen layers."
    if any(row.spreads[name] for row in rows for name in names):
        about_table = f"After ± stands the standard deviation over the seeds. {about_table}"
    scores, leads = {}, {}
    for name in names:
        if measured := {row.pool: row.intervals[name] for row in rows if name in row.intervals}:
            scores[name] = plots.intervals(f"{name}, %", measured)
        if ahead := {f"{row.pool} vs {row.leads[name].over}": row.leads[name] for row in rows if name in row.leads}:
            leads[f"lead in {name}"] = plots.intervals(f"lead in {name}, points", ahead, from_zero=True)
    chosen = [
        [row.pool, " ".join(f"{key}={value}" for key, value in row.settings.items()) or "the recipe's"] for row in rows
    ]

    sections = [
        Section("Results", f"{about_table} {LEAD_NOTE}" if leads else about_table, table=comparison_table(rows))
    ]
    if leads:
        note = "A bar is the 95% interval of a lead on the same images. One that crosses the line at 0 may be chance."
        sections.append(Section("Leads", note, plots=leads))
    note = "A bar is a score's own 95% interval. Bars may overlap even where a lead is clear."
    sections += [
        Section("Scores", note, plots=scores),
        Section("What the figures mean", table=[["figure", "meaning"], *([name, meaning_of(name)] for name in names)]),
        Section("Settings chosen on validation images", table=[["pool", "settings"], *chosen]),
    ]
    return sections_page("Pools compared", verdict_of(rows), basis, sections, recipe)
