"""What `patch(model, weights=...)` costs in accuracy and time, and saves in memory.

Accuracy is the mean KL divergence of the next token's distribution from the stock model's, in nats. All models compute
in float32, from the checkpoint's weights. The text is Python's language reference, which comes with the interpreter.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit

TOPICS = ("objects", "execmodel", "exceptions", "naming", "customization", "import")


def round_plainly(model: nn.Module) -> None:
    """The baseline: each group's largest magnitude becomes 7, in every layer but the head."""
    for layer in model.base_model.modules():  # type: ignore[union-attr]
        if isinstance(layer, nn.Linear):
            groups = layer.weight.unflatten(1, (-1, 32))
            scale = groups.abs().amax(2, keepdim=True) / 7
            groups.copy_((groups / scale).nan_to_num().round() * scale)


def log_probabilities(model: nn.Module, passages: list[Tensor]) -> Tensor:
    return torch.cat([model(ids).logits[0].log_softmax(-1) for ids in passages])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", help="files to read in place of Python's reference")
    parser.add_argument("--tokens", type=int, default=256, help="how many to take from each passage")
    options = parser.parse_args()
    texts = [path.read_text("utf-8") for path in options.text] if options.text else [topics[name] for name in TOPICS]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    cut = {"truncation": True, "max_length": options.tokens, "return_tensors": "pt"}
    passages = [tokenizer(" ".join(text.split()), **cut).input_ids for text in texts]

    def load() -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")

    exact = log_probabilities(load().float(), passages)
    print(f"{len(exact)} tokens\n{'weights':22}{'KL':>8}{'same top token':>16}{'MB':>6}{'seconds':>9}")
    for weights in (None, "int8", "int4", "int4, plain rounding"):
        model, start = load(), time.process_time()
        if weights == "int4, plain rounding":
            round_plainly(model.float())
            costs = ""
        else:
            attnkit.patch(model, weights=weights)  # type: ignore[arg-type]
            costs = f"{sum(each.nbytes for each in model.parameters()) / 1e6:6.0f}{time.process_time() - start:9.1f}"
        found = log_probabilities(model.float(), passages)
        divergence = nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
        agreement = (found.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{weights or 'as they are':22}{divergence:8.4f}{agreement:16.1%}{costs}", flush=True)


if __name__ == "__main__":
    main()
