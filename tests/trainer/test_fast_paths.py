"""The parts of the tuned GPU path that a CPU can run."""

import gzip
import json
from functools import partial

import pytest

from tests.support import hooks

pytestmark = pytest.mark.slow


def test_all_blocks_and_all_sizes_of_pack_share_their_graphs(train, tmp_path):
    result = train(training={"compile": True}, hook=partial(hooks.count_graphs, tmp_path / "graphs"))
    assert result.losses == pytest.approx(train().losses, abs=1e-4)
    assert len(set(result.column("tokens"))) > 2
    after_each_step = json.loads((tmp_path / "graphs").read_text())
    # On a CPU attention lies outside the graphs, and the parts after it learn at the second size that sizes vary.
    assert after_each_step[-1] == after_each_step[1] > 0


def test_the_real_compiler_gives_the_same_losses_and_leaves_its_cache(train):
    result = train(training={"compile": True}, environment={"TRAINMASTER_COMPILE_CACHE_KEY": "only ours"})
    assert result.losses == pytest.approx(train().losses, abs=1e-4)
    assert (result.folder / "compiled.bin").stat().st_size > 0


@pytest.mark.parametrize("keep", [True, False])
def test_putting_off_communication_changes_nothing(train, keep):
    result = train(ranks=2, parallelism={"keepGathered": keep}, training={"microBatchSize": 1, "packing": False})
    assert result.report.plan.keep_gathered == keep
    assert result.losses == pytest.approx(train().losses, abs=1e-4)
    assert result.column("gradNorm") == pytest.approx(train().column("gradNorm"), rel=1e-3)


def test_emulated_fp8_follows_bf16_and_is_packed(train):
    settings = {"ranks": 2, "training": {"precision": "bf16-mixed"}}
    result, plain = train(hook=hooks.plan_fp8, **settings), train(**settings)
    assert result.losses != plain.losses
    assert result.losses == pytest.approx(plain.losses, rel=0.01)
    assert not result.report.warnings


def test_a_profile_holds_the_steps_asked_for_and_status_the_pace(train):
    result = train(profiling={"startStep": 2, "endStep": 3})
    events = json.loads(gzip.decompress((result.folder / "profiles/from-step-2.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events) == 2 * 2, "with and without weight decay"
    assert "aten::mm" in (result.folder / "profiles/from-step-2.txt").read_text()
    progress, seconds = result.report.progress, result.column("seconds")[1:]
    assert progress.tokens_per_second == round(sum(result.column("tokens")[1:]) / sum(seconds))
    assert 0 <= progress.data_wait_seconds < progress.step_seconds
    assert progress.peak_memory_bytes > 100e6


def test_the_real_config_is_checked_before_any_weights_are_read(train, data, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((data / "llama" / name).read_bytes())
    model = {"source": str(tmp_path), "config": {"hidden_size": 8192, "intermediate_size": 32768}}
    assert "raise resources.memory" in train(model=model, resources={"memory": "4Gi"}, expect="DoesNotFit").message
