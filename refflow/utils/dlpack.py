"""Sharing memory with other libraries, without a copy."""

from refflow.core.interop.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
