"""Runs the snippets of one page of the docs, in order, in the current folder.

A `python` block is executed, or saved if its first line is a comment with a file's name. A `pycon`
block is a doctest. An `sh` block is a script. A `console` block is not run: it installs something,
or needs more than the tests have.
"""

import __future__

import doctest
import re
import subprocess
import sys
import textwrap
from pathlib import Path

BLOCK = re.compile(r"^( *)```(python|pycon|sh)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def run(page):
    names, text = {"__name__": "__main__"}, page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        language, code = block[2], textwrap.dedent(block[3])
        future = __future__.annotations.compiler_flag * ("annotations" in names)
        line = text.count("\n", 0, block.start(3))
        if saved := re.match(r"# (\w+\.py)\n", code):
            Path(saved[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(compile("\n" * line + code, str(page), "exec", future), names)
        elif language == "sh":
            subprocess.run(["sh", "-e", "-c", code], check=True)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
            if (
                doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
                .run(test, clear_globs=False)
                .failed
            ):
                sys.exit(1)
            names = test.globs


if __name__ == "__main__":
    run(Path(sys.argv[1]))
