import json

import pytest

import refflow
from refflow.core import state
from refflow.profiler import profile, record_function, schedule


def rows(profiled, **options):
    return {each.key: each for each in profiled.key_averages(**options)}


def test_calls_are_counted_by_backend_and_fallbacks_are_marked():
    x, z = refflow.ones(3), refflow.ones(3, 3)
    with refflow.set_backend("fast"), profile() as profiled:
        (x + x + x).exp(), z.matrix_exp()
    found = {key: (e.count, e.backend, e.is_fallback) for key, e in rows(profiled).items()}
    assert found == {
        "add": (2, "fast", False),
        "exp": (1, "fast", False),
        "matrix_exp": (1, "reference", True),
    }
    assert profiled.table().count("reference (fallback)") == 1
    _, _, first, _ = profiled.key_averages().table(sort_by="count", row_limit=1).splitlines()
    assert first.split()[:3] == ["add", "fast", "2"]
    with pytest.raises(ValueError, match="cannot sort by 'speed'"):
        profiled.table(sort_by="speed")


def test_the_reference_is_no_fallback_when_it_is_chosen():
    with refflow.set_backend("reference"), profile() as profiled:
        refflow.ones(3).exp()
    assert {(e.backend, e.is_fallback) for e in profiled.events()} == {("reference", False)}


def test_a_blocks_self_time_leaves_out_its_kernels(tmp_path):
    x = refflow.ones(2, 3)
    with profile(record_shapes=True, profile_memory=True) as profiled, record_function("block"):
        x.exp()
    block, exp = profiled.events()
    assert block.self_cpu_time_total == pytest.approx(block.cpu_time_total - exp.cpu_time_total)
    assert (exp.input_shapes, exp.cpu_memory_usage) == ([[2, 3]], 24)
    profiled.export_chrome_trace(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [span["name"] for span in spans] == ["block", "exp"]


def test_a_schedule_records_only_its_active_steps():
    cycles, inputs = [], [refflow.ones(step) for step in range(1, 13)]

    def keep(profiled):
        cycles.append([event.input_shapes[0][0] for event in profiled.events()])

    plan = schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=plan, on_trace_ready=keep, record_shapes=True) as profiled:
        for x in inputs:
            x.exp()
            profiled.step()
    assert cycles == [[4, 5], [8, 9]]


def test_an_error_ends_the_watching():
    with pytest.raises(IndexError), profile():
        refflow.ones(2)[refflow.tensor([5])]
    assert not state.thread.primitive_modes
