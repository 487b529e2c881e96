"""`trainmaster compare`."""

import statistics

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import format_duration
from trainmaster_trainer.evaluation.intervals import Measurement, changes
from trainmaster_trainer.output.pages.charts import Chart
from trainmaster_trainer.output.pages.facts import RunFacts, Score
from trainmaster_trainer.output.pages.rendering import number, render, setting
from trainmaster_trainer.output.scores import direction, interval_text
from trainmaster_trainer.storage.locations import locate

_CURVES = {"loss": "Training loss", "validationLoss": "Validation loss", "learningRate": "Learning rate"}
_BARS, _WIDTH = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588", 16
_NOT_COMPARABLE = (
    "These scores are not comparable, so none is starred: {}. They are of other rows, of another loss, or from a "
    "release that kept no scores of single rows."
)


def _read(location: str, volumes: dict[str, str]) -> RunFacts:
    if not (run := RunFacts.read(locate(location.rstrip("/") or "/", volumes))).record:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{location} holds no run.json. Name a job's output.location.")
    return run


def _sparklines(runs: list[RunFacts], key: str) -> list[str]:
    """On one scale."""
    series = [[value for _, value in run.series(key)] for run in runs]
    counts = [min(_WIDTH, len(each)) for each in series]
    means = [
        [statistics.fmean(each[len(each) * part // count : len(each) * (part + 1) // count]) for part in range(count)]
        for each, count in zip(series, counts, strict=True)
    ]
    low, high = (pick((value for each in means for value in each), default=0) for pick in (min, max))
    return ["".join(_BARS[round(7 * (value - low) / (high - low or 1))] for value in each) for each in means]


def _measured(run: RunFacts, name: str) -> Measurement:
    """Empty if the run has this score only as a number."""
    parts = (run.evaluation.get("measured", {}).get(f"after.{kind}", {}) for kind in ("validation", "answers"))
    return Measurement.model_validate(next((part for part in parts if name in part.get("values", ())), {}))


def _against_the_leader(name: str, runs: list[RunFacts]) -> tuple[int | None, dict[int, Json]] | None:
    """The run that is surely the best, if one is, and how far each other trails. None without a common measure."""
    scored = [number for number, run in enumerate(runs) if any(each.name == name for each in run.scores)]
    measured = {number: _measured(runs[number], name) for number in scored}
    if len({each.rows_key for each in measured.values()}) > 1 or not all(each.values for each in measured.values()):
        return None if len(scored) > 1 else (None, {})
    sign = direction(name, {"low": 1, "high": 1})
    leader = max(measured, key=lambda number: sign * measured[number].scores[name])
    gaps = {number: changes(measured[leader], each)[name] for number, each in measured.items() if number != leader}
    return leader if gaps and all(direction(name, gap) < 0 for gap in gaps.values()) else None, gaps


def compare(locations: list[str], volumes: dict[str, str]) -> tuple[Json, Json, str]:
    """The figures, the same as text for a table, and a page."""
    runs = [_read(location, volumes) for location in dict.fromkeys(locations)]
    names = [
        run.root.name if len({each.root.name for each in runs}) == len(runs) else run.root.location for run in runs
    ]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output.location")
    differing = {
        key: values for key in keys if (values := [run.settings.get(key) for run in runs]).count(values[0]) < len(runs)
    }
    scores = {
        name: [next((each for each in run.scores if each.name == name), Score(name, None, None)) for run in runs]
        for name in dict.fromkeys(score.name for run in runs for score in run.scores)
    }
    steps = [run.steps[-1]["step"] if run.steps else 0 for run in runs]
    ranked = {name: _against_the_leader(name, runs) for name in scores}
    apart, results = [name for name, found in ranked.items() if found is None], dict[str, list[str]]()
    for name, each in scores.items():
        results[name] = [
            number(score.after) + (f" (from {number(score.before)})" if score.before is not None else "")
            for score in each
        ]
        gaps = (ranked[name] or (None, {}))[1]
        intervals = {"change": [score.change for score in each], "less the best": list(map(gaps.get, range(len(runs))))}
        results |= {f"{name}, {label}": list(map(interval_text, own)) for label, own in intervals.items() if any(own)}
    results["verdict"] = [run.evaluation.get("verdict", "") for run in runs]
    results["steps"] = [
        f"{step:,}" + ", unfinished" * ("result" not in run.record) for run, step in zip(runs, steps, strict=True)
    ]
    results["time in steps"] = [format_duration(sum(line["seconds"] for line in run.steps)) for run in runs]
    tables: Json = {
        "names": names,
        "results": results,
        "best": {name: found[0] if found else None for name, found in ranked.items()},
        "settings": {key: list(map(setting, values)) for key, values in differing.items()},
        "warnings": [_NOT_COMPARABLE.format(", ".join(apart))] * bool(apart),
    }
    charts = (
        Chart.of(title, {name: run.series(key) for name, run in zip(names, runs, strict=True)})
        for key, title in _CURVES.items()
    )
    page = render("comparison.html", charts=list(filter(None, charts)), compared=True, **tables)
    curves = {title.lower(): lines for key, title in _CURVES.items() if any(lines := _sparklines(runs, key))}
    figures = [
        {"location": run.root.location, "step": step}
        | {
            when: {each.name: value for each in run.scores if (value := getattr(each, when)) is not None}
            for when in ("before", "after")
        }
        | {key: run.evaluation[key] for key in ("change", "verdict") if key in run.evaluation}
        | {"lessTheBest": {name: found[1][place] for name, found in ranked.items() if found and place in found[1]}}
        for place, (run, step) in enumerate(zip(runs, steps, strict=True))
    ]
    best = {name: runs[place].root.location for name, place in tables["best"].items() if place is not None}
    return (
        {"runs": figures, "best": best, "settings": differing, "warnings": tables["warnings"]},
        tables | {"curves": curves},
        page,
    )
