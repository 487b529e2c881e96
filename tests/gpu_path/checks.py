from tests.null_gpu.observation import growth_in_steps


def assert_steady(ranks, plan, layers, syncs=1):
    """Compiled whole, and after the first validation nothing compiled and as few waits for the GPU in each step."""
    for lines in ranks:
        settled = next(line for line in lines if line["event"] == "validation")
        assert lines[-1]["graph_breaks"] == []
        assert (lines[-1]["graphs"], lines[-1]["cudnn_plans"]) == (settled["graphs"], settled["cudnn_plans"])
        assert set(growth_in_steps(lines[lines.index(settled) :], "syncs")) == {syncs}
        if plan.compiled and plan.engine == "fsdp2":
            assert min(growth_in_steps(lines, "graph_runs")) >= layers
            assert lines[0]["most_variants"] < layers, "the blocks share their graphs"


def assert_settled(ranks):
    """For jobs whose blocks have several graphs, or whose convolutions cuDNN plans for each size."""
    for lines in ranks:
        settled = lines[next(number for number, line in enumerate(lines) if line["event"] == "validation") :]
        assert (lines[-1]["graphs"], lines[-1]["graph_breaks"]) == (settled[0]["graphs"], [])
        assert set(growth_in_steps(settled, "syncs")) == {1}
