"""Pickles of a `placement` from release 0.1.0 look for `Mesh` in this module."""

from refflow.distributed.sharding.spec import Mesh as Mesh
