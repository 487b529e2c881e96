from tests.null_gpu.observation import growth_in_steps


def _since_validation(lines):
    return lines[next(number for number, line in enumerate(lines) if line["event"] == "validation") :]


def assert_settled(ranks, syncs=1):
    """Compiled whole, and after the first validation nothing compiled and as few waits for the GPU in each step."""
    for settled in map(_since_validation, ranks):
        assert (settled[-1]["graphs"], settled[-1]["graph_breaks"]) == (settled[0]["graphs"], [])
        assert set(growth_in_steps(settled, "syncs")) == {syncs}


def assert_steady(ranks, plan, layers, syncs=1):
    """Also no new plan of cuDNN's, and one graph for all blocks."""
    assert_settled(ranks, syncs)
    for lines in ranks:
        assert lines[-1]["cudnn_plans"] == _since_validation(lines)[0]["cudnn_plans"]
        if plan.compiled and plan.engine == "fsdp2":
            assert min(growth_in_steps(lines, "graph_runs")) >= layers
            assert lines[0]["most_variants"] < layers, "the blocks share their graphs"
