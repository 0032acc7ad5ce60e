from attnkit.cli import app

app(prog_name="attnkit")
