"""OneRec, which is OneFlow's file format for records that each hold named arrays."""

from refflow.onerec.decoding import decode_onerec
from refflow.onerec.examples import Record
from refflow.onerec.frames import DamagedRecordError
from refflow.onerec.reading import OneRecReader, Records, read_onerec, records_in
from refflow.onerec.writing import OneRecWriter

__all__ = [
    "DamagedRecordError",
    "OneRecReader",
    "OneRecWriter",
    "Record",
    "Records",
    "decode_onerec",
    "read_onerec",
    "records_in",
]
