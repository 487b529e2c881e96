"""No fault of a tracker's server may end or hang a run. The clients are the real ones."""

import contextlib
import socket
import threading
import time
from functools import partial

import pytest

from tests.support import hooks
from tests.support.wandb_server import KEY, WandbServer

pytestmark = pytest.mark.slow
WANDB = {"tracking": {"wandb": {"project": "demo"}}}
IMPATIENT = partial(
    hooks.several, *(("set_constant", "output.tracking", name, 1) for name in ("_START_SECONDS", "_FINISH_SECONDS"))
)


@pytest.fixture
def wandb():
    with contextlib.closing(WandbServer()) as server:
        yield server


def losses_of(lines):
    return [line["train/loss"] for line in lines if "train/loss" in line]


def test_wandb_gets_every_loss_once_an_outage_at_the_start_is_over(train, wandb, tmp_path):
    # It ends when the first step is logged, which is after the client's first try has timed out.
    wandb.outage = lambda *_: None if (train.outputs / "run/metrics.jsonl").exists() else 503
    result = train("run", environment=wandb.environment(tmp_path) | {"WANDB_INIT_TIMEOUT": "1"}, **WANDB)
    (warning,) = result.report.warnings
    assert "Weights & Biases takes no metrics now" in warning
    ((run, lines),) = wandb.history.items()
    assert (losses_of(lines), wandb.finished) == (pytest.approx(result.losses), [run])


def test_the_attempts_of_a_run_that_was_deleted_in_wandb_add_to_one_new_run(train, wandb, tmp_path):
    wandb.is_deleted = lambda run: "-" not in run
    settings = {"environment": wandb.environment(tmp_path)} | WANDB
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    result = train("run", **settings)
    (lines,) = wandb.history.values()
    assert (losses_of(lines), result.report.warnings) == (pytest.approx(result.losses), None)


def test_wandb_going_away_during_a_run_costs_only_a_warning(train, wandb, tmp_path):
    wandb.outage = lambda path, _: 503 if path.endswith("file_stream") else None
    hook = partial(hooks.set_constant, "output.tracking", "_FINISH_SECONDS", 1)
    result = train(environment=wandb.environment(tmp_path), hook=hook, **WANDB)
    assert result.report.warnings == [
        "Weights & Biases did not get all the metrics. They are in the output's metrics.jsonl."
    ]


def test_a_key_that_wandb_refuses_is_named_before_training(train, wandb, tmp_path):
    wandb.outage = lambda *_: 401
    result = train(environment=wandb.environment(tmp_path), expect="BadCredentials", **WANDB)
    assert "WANDB_API_KEY" in result.message
    assert KEY not in result.message


def test_an_mlflow_server_whose_answer_never_ends_costs_only_warnings(train):
    def dribble():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
            while connection.send(b" "):  # each byte puts the client's timeout off
                time.sleep(0.2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=dribble, daemon=True).start()
        result = train(tracking={"mlflow": {"uri": f"http://127.0.0.1:{listener.getsockname()[1]}"}}, hook=IMPATIENT)
    assert ["takes no metrics" in each for each in result.report.warnings] == [True, False]
