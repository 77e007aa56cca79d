"""Golden files: the oracle's cases, truths and bounds, for programs in any language.

docs/golden.md specifies the format. Verifying reads only what was stored, and never runs an op, so
a folder means the same to every later version.
"""

from refflow.oracle.golden.verifying import Fault, Verification, verify
from refflow.oracle.golden.writing import Written, write

__all__ = ["Fault", "Verification", "Written", "verify", "write"]
