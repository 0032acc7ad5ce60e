"""`make demo`, on a short text. The first run downloads the model."""

import re

from examples import demo


def test_the_model_finds_the_fact_and_the_replay_is_accurate(capsys):
    demo.main(days=2)
    said = capsys.readouterr().out
    assert "green kettle" in said.partition("Answer:")[2]
    errors = [float(error) for error in re.findall(r"\d\.\de-\d\d", said)]
    assert len(errors) == 4
    assert max(errors) < 1e-3
