"""report.html."""

from trainmaster.api.base import Json
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, Report
from trainmaster_trainer.output.pages.charts import Chart
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.rendering import render
from trainmaster_trainer.storage.signed import write_signed

_MOST_SAMPLES, _MOST_CHARACTERS, _MOST_STEPS = 20, 2000, 8
_TITLES = {
    "reward": "Reward",
    "completionLength": "Tokens in an answer",
    "entropy": "Entropy",
    "groupsWithSignal": "Prompts whose answers differ in reward",
    "kl": "KL divergence",
    "loss": "Loss",
    "rewardAccuracy": "Reward accuracy",
    "rewardMargin": "Reward margin",
    "accuracy": "Accuracy",
    "meanAbsoluteError": "Mean absolute error",
    "ndcgAt10": "nDCG at 10",
    "recallAt10": "Recall at 10",
    "maxExpertLoad": "Load of the busiest expert",
    "learningRate": "Learning rate",
    "gradNorm": "Gradient norm",
    "seconds": "Seconds for a step",
}


def _verdict(run: RunFacts, outcome: Outcome) -> tuple[str, str]:
    """A sentence, and how to colour it."""
    if outcome.cause is not Reason.COMPLETED:
        return f"It failed: {outcome.reason}", "worse"
    return run.verdict, run.evaluation.get("verdict", "unclear")


def _shortened(sample: dict[str, str]) -> dict[str, str]:
    """A prompt's question is at its end."""
    long = {key: text for key, text in sample.items() if len(text) > _MOST_CHARACTERS}
    cut = {
        key: f"\u2026{text[-_MOST_CHARACTERS:]}" if key == "prompt" else f"{text[:_MOST_CHARACTERS]}\u2026"
        for key, text in long.items()
    }
    return sample | cut


def _spread(lines: list[Json]) -> list[Json]:
    """An even spread, with the first and the last."""
    return [
        lines[place]
        for place in sorted({each * (len(lines) - 1) // (_MOST_STEPS - 1) for each in range(_MOST_STEPS)})
        if lines
    ]


def _trial_charts(run: RunFacts) -> list[Chart]:
    if not (sweep := run.sweep):
        return []
    trials = {str(number): trial for number, trial in enumerate(sweep.trials)}
    key = "reward" if "grpo.beta" in run.settings else "loss"
    scores = {name: [(each.step, each.score) for each in trial.rungs] for name, trial in trials.items()}
    curves = {name: RunFacts.read(run.root / "trials" / name).series(key) for name in trials}
    charts = (Chart.of(f"Validation {sweep.metric}", dict(scores)), Chart.of(f"Training {key}", dict(curves)))
    return list(filter(None, charts))


def report_page(run: RunFacts, outcome: Outcome, report: Report) -> str:
    def chart(key: str) -> Chart | None:
        series = {"training": run.series(key), "validation": run.series(f"validation{key[0].upper()}{key[1:]}")}
        if (
            key == "reward"
            and len(parts := [name for name in run.steps[-1] if name.startswith("rewards/")] if run.steps else []) > 1
        ):
            series |= {name.removeprefix("rewards/"): run.series(name) for name in parts}
        if key == "kl" and run.settings.get("grpo.beta") == 0:
            return None
        if key == "loss" and "grpo.beta" in run.settings:  # its validation loss is only the reward's negative
            del series["validation"]
        return Chart.of(_TITLES[key], dict(series), run.restarts)

    live, samples = report.to_json(), run.evaluation.get("samples", [])
    peaks = (each.get("progress", {}).get("peakMemoryBytes") for each in (live, run.record))
    return render(
        "report.html",
        run=run,
        verdict=_verdict(run, outcome),
        message=outcome.message,
        charts=list(filter(None, map(chart, _TITLES))),
        trial_charts=_trial_charts(run),
        samples=list(map(_shortened, samples[:_MOST_SAMPLES])),
        answered=len(samples),
        rollouts=_spread([line for line in run.steps if line.get("samples")]),
        plan=run.record.get("plan") or live.get("plan", {}),
        data=live.get("data") or run.record.get("data", {}),
        warnings=list(dict.fromkeys([*run.record.get("warnings", ()), *live.get("warnings", ())])),
        peak=next(filter(None, peaks), None),
    )


def write_report(run: RunFacts, outcome: Outcome, report: Report) -> str | None:
    run.root.make_folder()
    place = write_signed(run.root / "report.html", report_page(run, outcome, report))
    return place.location if place else None
