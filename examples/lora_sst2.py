"""LoRA adapters on all-MiniLM-L6-v2 for SST-2: the posterior average against four baselines, at equal gradients.

pip install transformers peft && python examples/lora_sst2.py DATA/sst2

The folder holds train.txt, dev.txt and test.txt, with a label, a space and a sentence on each line. Every choice is
made on dev. The frozen layers below the adapters are run once, so that the whole comparison fits one CPU core.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import peft
import pytorch_lightning as pl
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from sgmcmc import Sampler

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LR, MEMBERS, SAMPLES = 32, 3e-3, 3, 16


class Sentiment(pl.LightningModule):
    """An ordinary module: the encoder's top layers with adapters, mean pooling and a linear head."""

    def __init__(self, layers, width):
        super().__init__()
        adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.layers = peft.inject_adapter_in_model(adapters, copy.deepcopy(layers)).train()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 2))

    def forward(self, states, mask):
        for layer in self.layers:
            states = layer(states, attention_mask=mask[:, None, None].log())
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch["states"], batch["mask"]), batch["label"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], LR)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class SimilarLengths:
    """Shuffled batches with little padding."""

    def __init__(self, rows):
        self.lengths = torch.tensor([len(states) for states, _ in rows])

    def __len__(self):
        return -(-len(self.lengths) // BATCH)

    def __iter__(self):
        batches = (self.lengths + 4 * torch.rand(len(self.lengths))).argsort().split(BATCH)
        return (batches[place].tolist() for place in torch.randperm(len(batches)))


def collate(rows):
    states, labels = zip(*rows, strict=True)
    mask = pad_sequence([torch.ones(len(row)) for row in states], batch_first=True)
    return {"states": pad_sequence(list(states), batch_first=True), "mask": mask, "label": torch.tensor(labels)}


@torch.no_grad()
def encoded(path, tokenizer, lower):
    """Each sentence's hidden states below the adapters, with its label; the shortest first."""
    lines = [line.split(" ", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    lines.sort(key=lambda line: len(tokenizer(line[1]).input_ids))
    rows = []
    for start in range(0, len(lines), BATCH):
        labels, texts = zip(*lines[start : start + BATCH], strict=True)
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        found = zip(lower(**tokens).last_hidden_state, tokens.attention_mask, labels, strict=True)
        rows += [(states[mask > 0], int(label)) for states, mask, label in found]
    return rows


def load(folder, model, adapted):
    """The three splits, and a function that makes a module with fresh adapters on the top `adapted` layers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.AutoModel.from_pretrained(model, attention_probs_dropout_prob=0.0).eval()
    top, encoder.encoder.layer = encoder.encoder.layer[-adapted:], encoder.encoder.layer[:-adapted]
    splits = {name: encoded(folder / f"{name}.txt", tokenizer, encoder) for name in ("train", "dev", "test")}
    return splits, lambda: Sentiment(top, encoder.config.hidden_size)


def fit(module, rows, steps, *callbacks):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(max_steps=steps, callbacks=list(callbacks), devices=1, **off)
    trainer.fit(module, DataLoader(rows, batch_sampler=SimilarLengths(rows), collate_fn=collate))
    return module


def in_order(rows):
    return DataLoader(rows, BATCH, collate_fn=collate)


@torch.no_grad()
def logits(module, rows, dropout=False):
    module.train(dropout)
    return torch.cat([module(batch["states"], batch["mask"]) for batch in in_order(rows)])


def labels_of(rows):
    return torch.tensor([label for _, label in rows])


def best_temperature(values, labels):
    return min(torch.logspace(-1, 1, 401).tolist(), key=lambda scale: F.cross_entropy(values / scale, labels))


def scores(samples, labels):
    """Of the average of logits [sample, row, class]. Error detection is the AUROC of low confidence for a mistake."""
    probabilities = samples.softmax(-1).mean(0)
    confidence, predicted = probabilities.max(-1)
    right = predicted == labels
    gaps = torch.zeros(15).index_add(0, (confidence * 15).long().clamp_max(14), confidence - right.float())
    return {
        "accuracy": right.float().mean().item(),
        "NLL": F.nll_loss(probabilities.log(), labels).item(),
        "calibration error": gaps.abs().sum().item() / len(labels),
        "error detection": (confidence[right][:, None] > confidence[~right]).float().mean().item(),
    }


def compare(splits, make, gradients, directory, scored="test"):
    """Each method's scores. All but the first three, which share one model, spend the gradients afresh."""
    train, dev, rows = splits["train"], splits["dev"], splits[scored]
    tuned = fit(make(), train, gradients)
    members = [fit(make(), train, gradients // MEMBERS) for _ in range(MEMBERS)]

    # Fine-tune for three quarters of the gradients, and sample for the rest. The prior and the step are the defaults.
    module = fit(make(), train, gradients - gradients // 4)
    sampler = Sampler(samples=SAMPLES, directory=directory)
    fit(module, train, gradients // 4, sampler)

    plain = logits(tuned, rows)[None]
    outputs = {
        "fine-tuned": plain,
        "temperature-scaled": plain / best_temperature(logits(tuned, dev), labels_of(dev)),
        "MC dropout": torch.stack([logits(tuned, rows, dropout=True) for _ in range(SAMPLES)]),
        "ensemble of adapters": torch.stack([logits(member, rows) for member in members]),
        "posterior average": sampler.posterior.outputs(module, in_order(rows)).flatten(0, 1),
    }
    return {name: scores(samples, labels_of(rows)) for name, samples in outputs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="a BERT encoder, by name or folder")
    parser.add_argument("--layers", type=int, default=2, help="the top layers that get adapters")
    parser.add_argument("--gradients", type=int, default=648, help="for each method; three epochs")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    options = parser.parse_args()
    pl.seed_everything(0)
    splits, make = load(options.folder, options.model, options.layers)
    with tempfile.TemporaryDirectory() as directory:
        table = compare(splits, make, options.gradients, directory, options.split)
    print(f"{options.split:22}", *(f"{name:>18}" for name in table["fine-tuned"]))
    for method, values in table.items():
        print(f"{method:22}", *(f"{value:18.4f}" for value in values.values()))


if __name__ == "__main__":
    main()
