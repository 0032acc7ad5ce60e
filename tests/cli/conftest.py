import pytest
from typer.testing import CliRunner

from attnkit.cli import app


@pytest.fixture
def command(monkeypatch):
    """Runs `attnkit` with some arguments in this process."""
    monkeypatch.setattr("rich._console", None)  # it would remember the width of another test's terminal
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "100"}, catch_exceptions=False)
