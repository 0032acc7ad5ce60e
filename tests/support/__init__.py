"""Helpers that the tests share. None of them uses attnkit's own lowering."""
