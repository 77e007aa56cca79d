"""The path from a call of an op to its kernel: ops, primitives, modes and backends."""
