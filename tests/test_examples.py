"""The examples, on inputs small enough for a test."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from sgmcmc import Posterior


def test_lora_adapters_are_sampled_with_no_setting_and_compared_at_equal_gradients():
    pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", "a", "film"]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("tiny")
    for name in ("train", "dev", "test"):
        lines = [f"{label} {'a ' * (row % 3)}{words[5 + label]} film" for row, label in enumerate([0, 1] * 48)]
        Path(f"{name}.txt").write_text("\n".join(lines))

    example = runpy.run_path(str(ROOT / "examples/lora_sst2.py"))
    table = example["compare"](*example["load"](Path(), "tiny", 1), 192, "run")
    assert len(table) == 5 and all(scores["accuracy"] == 1 and scores["NLL"] < 0.3 for scores in table.values())
    posterior = Posterior.load("run")
    assert "mean='initial'" in posterior.target["prior"] and posterior.summary["gradients"] == 48
    assert all("lora_" in name or name.startswith("head.") for name in posterior.names)

    logits = torch.tensor([[[0.0, 2.0], [0.0, 1.0], [0.0, -3.0], [0.0, 4.0]]])
    scores = example["scores"](logits, torch.tensor([1, 0, 0, 1]))
    assert (scores["accuracy"], scores["error detection"]) == (0.75, 1)
    assert scores["calibration error"] == pytest.approx((0.1192 + 0.7311 + 0.0474 + 0.0180) / 4, abs=1e-4)
