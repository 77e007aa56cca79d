import subprocess
import sys
import venv
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from refflow import oracle
from refflow.oracle import Adapter, CannotCheckError, Convention, alike, formula, function, targets
from refflow.oracle.case import Named, call
from refflow.oracle.cases.inputs import given
from refflow.oracle.running.worker import Worker
from refflow.oracle.targets.adapted import AdaptedTarget

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "my_adapter.py")
PLAIN = Adapter(imports="", module="np", tensor="{array}", ops={})
X = given([[1, 2], [3, 4]])

ON_REFFLOW = """
from refflow.oracle import Adapter, Tape, Vjp, alike, formula

adapter = Adapter(
    imports="import refflow as rf",
    module="rf",
    tensor="rf.from_numpy({array})",
    numpy="{x}.detach().numpy()",
    gradients=%s,
    ops={**alike("input", "exp"), "square": formula("{input} * {input}.detach()")},
)
"""


def spelled(op, spellings, *args, **kwargs):
    target = AdaptedTarget("plain", replace(PLAIN, ops={op: spellings}))
    case = call(*args, **kwargs).but(op=op, form=op)
    return target.run(case).unsupported or target.program(case).lines[-1].removeprefix("result = ")


def test_a_spelling_renames_converts_and_states_defaults():
    var = function("var", "input", dim="axis", correction="ddof").passing(ddof=1)
    assert spelled("var", var, X, 0) == "np.var(x, ddof=1, axis=0)"
    assert spelled("var", var, X, correction=0, keepdim=False) == "np.var(x, ddof=0)"
    assert spelled("var", var, X, correction=None) == "np.var(x, ddof=1)"
    assert spelled("var", var, X, keepdim=True) == "var has no keepdim"
    assert spelled("diagonal", function("diagonal", "input offset dim1"), X, dim1=0) == (
        "np.diagonal(x, 0, 0)"
    )
    total = function("sum", dim="axis", dtype="dtype").converting(dim=tuple)
    assert (
        spelled("sum", total, X, [0], dtype=Named("int8")) == "np.sum(x, axis=(0,), dtype=np.int8)"
    )


def test_the_first_spelling_that_can_express_a_call_is_used():
    both = [
        function("absent"),
        function("max"),
        formula("{input}.max({dim}), {input}.argmax({dim})"),
    ]
    assert spelled("max", both, X) == "np.max(x)"
    assert spelled("max", both, X, 1) == "x.max(1), x.argmax(1)"


def test_a_negative_number_stays_whole_in_a_formula():
    assert spelled("pow", formula("{input} ** {exponent}"), -2, X) == "(-2) ** x"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ops": alike("input", "negative")}, "did you mean neg"),
        ({"ops": alike("x", "exp")}, "exp has no parameter 'x'"),
        ({"conventions": [Convention("why", "exp", "wrong valeu")]}, "not a verdict"),
    ],
)
def test_a_mistake_in_an_adapter_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(PLAIN, **fields)


def test_a_convention_covers_only_what_it_names():
    convention = Convention("why", "s* gelu", "wrong *", "!invalid call", "*int*")
    assert convention.covers("nn.functional.gelu", "wrong dtype", "plain", ["float32", "int8"])
    assert not convention.covers("exp", "wrong dtype", "plain", ["int8"])
    assert not convention.covers("sum", "inaccurate", "plain", ["int8"])
    assert not convention.covers("sum", "wrong dtype", "invalid call", ["int8"])
    assert not convention.covers("sum", "wrong dtype", "plain", ["float32"])
    assert not Convention("why").covers("sum", "crash", "plain", [])
    assert Convention("why", verdicts="crash").covers("sum", "crash", "plain", [])


def test_the_example_is_checked_and_its_convention_is_set_apart():
    report = oracle.check(EXAMPLE, ["log", "sum"], keep=lambda case: case.rule != "large")
    assert any(each.op == "log" and "masked" in each.reason for each in report.conventions)
    assert any("ma.sum(x" in each.repro for each in report.findings)


@pytest.mark.parametrize(
    "style",
    [
        "Tape()",
        'Vjp("(lambda x: rf.autograd.grad(({f})(x), x, {grad}))({inputs}.requires_grad_())")',
    ],
)
def test_a_wrong_gradient_is_found_and_shown_in_either_style(tmp_path, capsys, style):
    (file := tmp_path / "halved.py").write_text(ON_REFFLOW % style)
    report = oracle.check(
        str(file),
        ["exp", "square"],
        in_process=True,
        keep=lambda case: case.rule == "gradient" and case.dtypes == ("float64",),
    )
    assert report.judged["exp"]
    (finding,) = report.findings
    assert (finding.op, finding.verdict) == ("square", "wrong gradient")
    exec(finding.repro, {})
    assert float(capsys.readouterr().out) == float(finding.actual)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no adapter file"),
        ("x = (", "SyntaxError"),
        ("x = 1", "must define `adapter`"),
        (
            "from refflow.oracle import Adapter\nadapter = Adapter(imports='import absent', "
            "module='absent', tensor='{array}', ops={}, install='absent-core')",
            "absent is not installed; run `pip install absent-core`",
        ),
    ],
)
def test_an_adapter_that_cannot_load_says_why(tmp_path, text, message):
    file = tmp_path / "mine.py"
    if text:
        file.write_text(text)
    with pytest.raises(CannotCheckError, match=message):
        targets.load(str(file))


@pytest.mark.parametrize(("name", "least"), [("jax", 200), ("mlx", 100), ("tinygrad", 100)])
def test_a_table_can_be_read_without_its_framework(name, least):
    assert len(targets.adapter_of(name).ops) >= least
    assert name not in sys.modules


def test_the_device_is_used_and_shows_in_the_program():
    adapter = replace(
        PLAIN,
        ops=alike("input", "abs"),
        use_device="sizes = {{'twice': 2}}; factor = sizes[{device}]",
        place="({x} * sizes[{device}])",
    )
    target, case = AdaptedTarget("plain", adapter, "twice"), call(X).but(op="abs", form="abs")
    assert target.run(case).results["result"].array.tolist() == [[2, 4], [6, 8]]
    exec("\n".join(target.program(case).lines), scope := {})
    assert (scope["factor"], scope["result"].tolist()) == (2, [[2, 4], [6, 8]])
    with pytest.raises(CannotCheckError, match="cannot start plain on 'gpu'"):
        AdaptedTarget("plain", adapter, "gpu")


@pytest.mark.parametrize("name", ["numpy", "reference", "refflow"])
def test_a_device_that_is_not_there_ends_the_check(name):
    with pytest.raises(CannotCheckError, match=r"device|abacus"):
        targets.load(name, "abacus")


def test_another_environment_needs_only_numpy_and_sees_nothing_of_this_one(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = str(tmp_path / "env" / "bin" / "python")
    with pytest.raises(CannotCheckError, match="numpy"):
        Worker("numpy", 20, python=python)
    where = [python, "-c", "import site; print(site.getsitepackages()[0])"]
    packages = Path(subprocess.check_output(where, text=True).strip())
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / each.name).symlink_to(each)
    with closing(Worker(EXAMPLE, 20, python=python)) as worker:
        outcome = worker.ask("run", call(X).but(op="sum", form="sum"))()
    assert outcome.results["result"].array == 10
    with pytest.raises(CannotCheckError, match="pip install torch"):
        Worker("torch", 20, python=python)


def test_an_interpreter_that_is_not_there_is_named(tmp_path):
    with pytest.raises(CannotCheckError, match="no such program"):
        Worker("numpy", 20, python=str(tmp_path / "python"))
