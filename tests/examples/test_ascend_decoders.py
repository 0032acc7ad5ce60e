import json

from tests.support.process import attnkit_run


def test_both_decoders_give_the_tokens_of_transformers():
    result = attnkit_run("--device", "npu", "examples/ascend_decoders.py")
    assert result.returncode == 0, result.stderr
    tokens = [json.loads(line.split(":")[1]) for line in result.stdout.splitlines()]
    assert [len(run) for run in tokens] == [12] * 8
    assert tokens[::2] == tokens[1::2]
    assert all(len(set(run)) > 3 for run in tokens)
