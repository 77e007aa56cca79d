"""Whatever release 0.1.0 could name in a pickle is still found by `pickle` itself."""

import pickle
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("pickled_names.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_the_names_of_a_module_are_found(line):
    module, *names = line.split()
    for name in names:
        parts = (pickle.UNICODE + each.encode() + b"\n" for each in (module, name))
        found = pickle.loads(b"\x80\x04" + b"".join(parts) + pickle.STACK_GLOBAL + pickle.STOP)
        assert found is not None
