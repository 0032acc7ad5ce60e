"""The `attnkit` command."""
