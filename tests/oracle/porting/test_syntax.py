import math

import pytest

from refflow.oracle.case import Named
from refflow.oracle.porting.syntax import BadLineError, Call, Shaped, parse


def test_a_call_has_its_api_its_arguments_and_its_keywords():
    line = 'paddle.Tensor.argsort(Tensor([6, 70],"int64"), axis=1, descending=True, )\r\n'
    keywords = {"axis": 1, "descending": True}
    assert parse(line) == Call("paddle.Tensor.argsort", (Shaped((6, 70), "int64"),), keywords)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('Tensor([],"bfloat16")', Shaped((), "bfloat16")),
        ("Tensor(paddle.Size([3, 0]), 'int')", Shaped((3, 0), "int64")),
        ("list[4,9,]", [4, 9]),
        ("list[]", []),
        ("tuple(4,-1,)", (4, -1)),
        (
            "tuple(list[0, 1],slice(1,None,2),Ellipsis,None,)",
            ([0, 1], slice(1, None, 2), ..., None),
        ),
        ("Dtype(float16)", Named("float16")),
        ("type(numpy.float32)", Named("float32")),
        ("-math.inf", -math.inf),
        ("1e-05", 1e-5),
        ("complex(1.0,-2.5)", 1 - 2.5j),
        ("numpy.int64(3)", 3),
        ('"ij,j->(i"', "ij,j->(i"),
    ],
)
def test_a_value_is_read(text, value):
    (found,) = parse(f"paddle.f({text}, )").args
    assert found == value
    assert type(found) is type(value)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("paddle.f(1", "column 11: expected ',' or '\\)', found the end"),
        ("paddle.f(a=", "expected a value"),
        ("paddle.f(1) + 2", "expected the end of the line"),
        ("paddle.f(2**40)", "found '\\*'"),
        ("paddle.f(a=1, 2)", "expected a keyword"),
        ("paddle.f(a=1, a=2)", "a is given twice"),
        ('paddle.f(Tensor([-1],"float32"))', "sizes from 0 up"),
        ('paddle.f(print("x"))', "cannot read print"),
        ("paddle.f(" + "list[" * 5000, "nested"),
        ("paddle.f(" + "9" * 5000 + ")", "64 bits"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_line_says_what_is_wrong(line, cause):
    with pytest.raises(BadLineError, match=cause):
        parse(line)


def test_a_line_cut_anywhere_is_bad_and_nothing_worse():
    line = 'paddle.f(Tensor([1, 9],"float16"), a=tuple(slice(0,-1,None),-1.5e3,), b=Dtype(bool), )'
    for end in range(len(line)):
        with pytest.raises(BadLineError):
            parse(line[:end])
