"""The tensor, the dispatcher that runs ops on it, and the recording half of autograd."""

# The rest of this package imports parts of the tensor module, so it must be loaded first.
from refflow.core import tensor as tensor
