"""The serving example gives the tokens of transformers. The first run downloads the model."""

import torch

from examples import serve

NEW_TOKENS = 8


def test_mixed_batches_from_one_paged_cache_give_the_greedy_tokens_of_transformers():
    model, tokenizer, requests = serve.load()
    steps = [[len(run) for _, run in batch] for batch in serve.serve(model, requests, NEW_TOKENS)]
    assert any(min(step) == 1 < max(step) for step in steps), "no step mixed prefill with decode"
    assert max(len(request.prompt) for request in requests) > serve.STEP_TOKENS, "no prompt was cut into chunks"

    model.set_attn_implementation("sdpa")
    tokenizer.padding_side = "left"
    prompts = tokenizer.pad({"input_ids": [request.prompt for request in requests]}, return_tensors="pt")
    with torch.inference_mode():
        generated = model.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=False)
    for request, tokens in zip(requests, generated[:, prompts.input_ids.shape[1] :].tolist(), strict=True):
        end = model.config.eos_token_id
        assert request.answer == (tokens[: tokens.index(end) + 1] if end in tokens else tokens)


def test_the_script_prints_an_answer(capsys, monkeypatch):
    monkeypatch.setattr(serve, "PROMPTS", ["What is the capital of France?"])
    serve.main(max_new_tokens=2)
    assert capsys.readouterr().out.endswith("France?\nThe capital\n")
