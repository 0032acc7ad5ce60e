"""The fine-tuning example, on a tiny random BERT."""

import math
import re

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from examples import finetune


def test_both_variants_train_and_report(tmp_path, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *finetune.VERDICTS[0], *finetune.VERDICTS[1]]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    finetune.main(str(tmp_path), steps=3, batch=4, tokens=24)
    said = capsys.readouterr().out
    for variant, implementation in (("stock", "sdpa"), ("patched", "attnkit")):
        losses = [float(loss) for loss in re.findall(rf"{variant}: loss (\S+),", said)]
        assert losses == pytest.approx([math.log(2)] * 3, abs=0.05)
        assert re.search(rf"{variant} .* \d+ ms .* [1-9]\d+ MiB", said)
        assert finetune.learner(str(tmp_path), variant)[0].config._attn_implementation == implementation
