"""Turns findings into text, HTML, JUnit XML, baselines and programs that reproduce them."""
