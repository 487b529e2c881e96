"""`trainmaster compare`."""

import statistics

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import format_duration
from trainmaster_trainer.output.pages.charts import Chart
from trainmaster_trainer.output.pages.facts import RunFacts, Score
from trainmaster_trainer.output.pages.rendering import number, render, setting
from trainmaster_trainer.storage.locations import locate

_CURVES = {"loss": "Training loss", "validationLoss": "Validation loss", "learningRate": "Learning rate"}
_BARS, _WIDTH = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588", 16
_HELD_OUT = (
    "data.validation",
    "data.validationFraction",
    "evaluation.maxExamples",
    "evaluation.generate.maxExamples",
    "task",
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


def _best(scores: list[Score]) -> int | None:
    done = [number for number, score in enumerate(scores) if score.after is not None]
    wins = (
        own
        for own in done
        if all(
            Score(scores[own].name, scores[other].after, scores[own].after).direction > 0
            for other in done
            if other != own
        )
    )
    return next(wins, None) if len(done) > 1 else None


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
    results = {
        name: [
            number(score.after) + (f" (from {number(score.before)})" if score.before is not None else "")
            for score in each
        ]
        for name, each in scores.items()
    }
    results["steps"] = [
        f"{step:,}" + ", unfinished" * ("result" not in run.record) for run, step in zip(runs, steps, strict=True)
    ]
    results["time in steps"] = [format_duration(sum(line["seconds"] for line in run.steps)) for run in runs]
    other_rows = [key for key in _HELD_OUT if key in differing]
    tables = {
        "names": names,
        "results": results,
        "best": {name: _best(each) for name, each in scores.items()},
        "settings": {key: list(map(setting, values)) for key, values in differing.items()},
        "warnings": [f"The scores may not be comparable: the runs differ in {', '.join(other_rows)}."]
        * bool(other_rows),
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
        for run, step in zip(runs, steps, strict=True)
    ]
    return {"runs": figures, "settings": differing, "warnings": tables["warnings"]}, tables | {"curves": curves}, page
