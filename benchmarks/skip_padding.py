"""`SentenceTransformer.encode`, stock and patched, on texts from Python's own documentation."""

import copy
import random
import time
from pydoc_data.topics import topics

import typer
from sentence_transformers import SentenceTransformer

import attnkit


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2", rounds: int = 2) -> None:
    stock = SentenceTransformer(name, device="cpu")
    attnkit.patch(padded := copy.deepcopy(stock), skip_padding=False)
    attnkit.patch(skipping := copy.deepcopy(stock))
    paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")} - {""})
    words, draw = " ".join(paragraphs).split(), random.Random(0)
    mixes = {f"{count} paragraphs": draw.sample(paragraphs, count) for count in (32, 256)}
    mixes["128 of 5 to 120 words"] = [" ".join(words[n * 120 :][: draw.randint(5, 120)]) for n in range(128)]
    print(f"{'texts':21}  tokens  padding  stock, s  speed-up with padding  without  largest difference")
    for mix, texts in mixes.items():
        by_length = sorted(texts, key=len, reverse=True)  # as `encode` batches them
        masks = [
            stock.preprocess(by_length[start : start + 32])["attention_mask"] for start in range(0, len(texts), 32)
        ]
        tokens, places = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
        best, embeddings = [float("inf")] * 3, {}
        for _ in range(rounds):
            for side, model in enumerate((stock, padded, skipping)):
                start = time.perf_counter()
                embeddings[side] = model.encode(texts)
                best[side] = min(best[side], time.perf_counter() - start)
        ratios = f"{best[0] / best[1]:22.2f} {best[0] / best[2]:8.2f}"
        difference = abs(embeddings[2] - embeddings[0]).max()
        print(f"{mix:21} {tokens:7} {1 - tokens / places:8.0%} {best[0]:9.2f} {ratios} {difference:19.1e}", flush=True)


if __name__ == "__main__":
    typer.run(main)
