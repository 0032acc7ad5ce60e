from examples import deepseek


def test_the_layer_follows_transformers_across_a_page():
    sizes = deepseek.V2_LITE | {"hidden_size": 64, "num_attention_heads": 2}
    differences = [difference for difference, _, _ in deepseek.compare(sizes, [127, 1, 1])]
    assert len(differences) == 3
    assert all(difference < 1e-4 for difference in differences)
