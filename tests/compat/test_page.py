import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "compat.md"


def test_the_code_in_the_manual_runs():
    installing, plain = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    # The block that needs no `install()` comes first, since that cannot be undone.
    subprocess.run([sys.executable, "-c", plain + installing], check=True)
