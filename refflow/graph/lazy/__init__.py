"""`refflow.compile`: the user's Python always runs, and its kernels are queued.

The queue is flushed when a value is needed or the call returns. What it holds at that moment is a
*segment*. A segment that has been seen before is looked up by its content and runs as an optimised
program. Nothing about Python's state is assumed, so nothing can go stale.
"""
