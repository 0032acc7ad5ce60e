"""Cuts attention into pieces and deals them out to workers."""
