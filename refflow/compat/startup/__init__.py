"""This folder is put on a child process's `PYTHONPATH`, so that its `sitecustomize` runs."""
