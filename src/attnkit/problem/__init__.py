"""Frozen descriptions of what is to be computed. Operators make them and backends run them."""
