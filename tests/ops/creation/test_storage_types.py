import pytest
from twins import as_in_torch


@pytest.mark.filterwarnings("ignore:TypedStorage")
@as_in_torch
def test_a_storage_class_fixes_the_dtype(lib):
    storage = lib.FloatStorage([1.5, 2.5])
    kinds = isinstance(storage, lib.FloatStorage), isinstance(storage, lib.LongStorage)
    return kinds, storage.long().tolist(), lib.empty(0).set_(storage), len(lib.ByteStorage(3))
