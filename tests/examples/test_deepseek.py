from examples import deepseek


def test_the_layer_follows_transformers_across_a_page():
    sizes = deepseek.V2_LITE | {"hidden_size": 64, "num_attention_heads": 2}
    differences = [difference for difference, _, _ in deepseek.compare(sizes, [127, 1, 1])]
    assert len(differences) == 3
    assert all(difference < 1e-4 for difference in differences)


def test_the_script_prints_a_line_for_each_step(capsys):
    deepseek.main(prompt=3)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(int(row[0]), float(row[1]) < 1e-4) for row in rows] == [(3, True), *[(1, True)] * 4]
