"""`attnkit run --patch transformers serve` answers an HTTP client with the stock model's words."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.compat.tiny_models import DECODERS, SIZES, stock, tokens

STEPS = 6
# The server's own command, in which a copy gathered from the paged cache, or a call of `sdpa`, fails the request.
STRICT_SERVER = """
import torch
from transformers.cli.transformers import main
torch.index_select = torch.nn.functional.scaled_dot_product_attention = None
if __name__ == "__main__":  # the model runs in a spawned process
    main()
"""


@pytest.fixture
def folder(tmp_path):
    words = {f"w{index}": index for index in range(SIZES["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(tmp_path / "tiny")
    tiny().save_pretrained(tmp_path / "tiny")
    return tmp_path


def tiny():
    return stock("llama", **SIZES | DECODERS["llama"] | {"eos_token_id": None})


@contextmanager
def serving(folder, command, options):
    """Yield the address of a server on a port of the system's choice."""
    line = [sys.executable, "-m", "attnkit.cli", "run", "--patch", *command, "serve", "tiny", *options]
    line += ["--host", "127.0.0.1", "--port", "0", "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, cwd=folder, env=environment, **pipes) as server:
        watchdog, log = threading.Timer(600, server.kill), ""
        watchdog.start()
        try:
            while not (address := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                log += (said := server.stdout.readline())
                assert said, log
            yield address[1]
        finally:
            server.terminate()
            print(log := log + server.stdout.read())
            watchdog.cancel()
    assert "attnkit leaves" not in log


def in_words(ids):
    return " ".join(f"w{index}" for index in ids.tolist())


def ask(address, prompt):
    messages = [{"role": "user", "content": in_words(prompt[0])}]
    question = {"model": "tiny", "messages": messages, "max_tokens": STEPS, "temperature": 0}
    with requests.Session() as client:
        client.trust_env = False  # no proxy
        reply = client.post(f"{address}/v1/chat/completions", json=question, timeout=600)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["message"]["content"].strip()


BATCHING = ["--continuous-batching", "--cb-num-blocks", "32", "--cb-block-size", "4", "--cb-max-batch-tokens", "16"]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        pytest.param(["transformers"], BATCHING, id="batching"),
        pytest.param(["strict.py"], BATCHING, id="in place", marks=pytest.mark.large),
        pytest.param(["strict.py"], [], id="one by one", marks=pytest.mark.large),
    ],
)
def test_concurrent_requests(folder, command, options):
    (folder / "strict.py").write_text(STRICT_SERVER)
    prompts, eager = [tokens(length, 1) for length in (3, 21, 9, 14)], tiny()
    with serving(folder, command, options) as address, ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(ask, [address] * len(prompts), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = eager.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=STEPS, do_sample=False)
        assert reply == in_words(wanted[0, -STEPS:])
