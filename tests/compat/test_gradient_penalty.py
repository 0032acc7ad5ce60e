"""A patched model takes a gradient penalty, through attnkit's attention and its norms."""

import pytest
import torch
from transformers import AutoModel

from tests.compat import tiny_models as tiny
from tests.support.tracing import Recorder


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_gradients_are_those_of_eager(family):
    def penalty(model):
        embeddings = model.get_input_embeddings()(tiny.tokens())
        hidden = model(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state
        (gradient,) = torch.autograd.grad(hidden[mask.bool()].sin().sum(), embeddings, create_graph=True)
        return gradient.square().sum()

    models, mask = tiny.build(family, AutoModel, **tiny.SIZES | tiny.DECODERS.get(family, {})), tiny.padding("right")
    tiny.assert_gradients_agree(models, penalty)
    loss = penalty(models[0])
    with Recorder() as recorder:
        loss.backward()
    called = {function.name() for function, _ in recorder.calls}
    assert "attnkit::_flash_attn_second_backward" in called
    assert ("attnkit::norm_backward" in called) == (family == "llama")  # BERT keeps PyTorch's LayerNorm
