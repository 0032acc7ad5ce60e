"""A patched model with an int8 cache against one with a float cache: divergence, memory and the time of a step."""

import copy
import time
from pydoc_data.topics import topics

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit


@torch.no_grad()
def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "bfloat16",
    contexts: str = "64,1024,4096",
    steps: int = 64,
) -> None:
    floats = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    shared = {id(weight): weight for weight in floats.parameters()}  # where they lie changes a step by a tenth
    attnkit.patch(int8 := copy.deepcopy(floats, shared), kv_cache="int8")
    attnkit.patch(floats)
    text = " ".join(" ".join(topics[topic] for topic in ("execmodel", "types")).split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    print("context  mean KL  memory  float step, ms  speed-up")
    for context in map(int, contexts.split(",")):
        caches = [floats(ids[:, :context], logits_to_keep=1).cache]
        caches.append(copy.deepcopy(caches[0]))  # the int8 model quantises it, as it does its own after a prompt
        best, divergence = [float("inf")] * 2, 0.0
        for token in ids[0, context : context + steps]:
            logs = []
            for side, model in enumerate((floats, int8)):
                start = time.perf_counter()
                logits = model(token.view(1, 1), cache=caches[side]).logits
                best[side] = min(best[side], time.perf_counter() - start)
                logs.append(logits.float().log_softmax(-1))
            divergence += float((logs[0].exp() * (logs[0] - logs[1])).sum()) / steps
        filled = sum(layer.keys.nbytes + layer.values.nbytes for layer in caches[0].layers)
        held = sum(getattr(layer, "nbytes", None) or 2 * layer.keys.nbytes for layer in caches[1].layers)
        print(
            f"{context:7} {divergence:8.4f} {held / filled:7.2f} {best[0] * 1e3:15.1f} {best[0] / best[1]:9.2f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
