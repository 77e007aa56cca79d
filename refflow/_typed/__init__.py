"""Signatures of the functions and methods that `@op` derives, for editors and type checkers."""
