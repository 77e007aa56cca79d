"""Symbolic sizes.

While a model is traced, each dynamic size is a `Symbol`, and so is any number that is computed from
one. `expressions` does the arithmetic, and `bounds` proves what it can about the results. Where
Python decides something that cannot be proved, `constraints` records a condition for the file to
enforce. `shadowing` keeps built-ins such as `len` and `int` from turning a symbol into a constant.
"""
