"""`make demo`, on a short text. The first run downloads the model."""

import re

from examples import demo


def test_every_model_finds_the_fact_and_is_timed(capsys):
    demo.main(days=1, most_tokens=14)
    said = capsys.readouterr().out
    assert " ".join(said.partition(demo.QUESTION)[2].split()).count("green kettle") == 3
    assert len(re.findall(r"\d\.\dx", said)) == 12
