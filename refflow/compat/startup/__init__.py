"""The folder that is put on a child process's `PYTHONPATH`, for its `sitecustomize`."""
