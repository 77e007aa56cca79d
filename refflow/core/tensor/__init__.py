"""The tensor, and what it is made of: dtypes, devices, metadata and storage."""

from refflow.core.tensor.tensor import Tensor as Tensor
