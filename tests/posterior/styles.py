"""Modules and batches in the styles that users bring. `by_hand` gives the counted terms' distribution and targets."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributions as D
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader


class Style:
    """`unlabelled` drops a batch's targets."""

    collate = None

    @staticmethod
    def item():
        x = torch.randn(4)
        return x, x[:3].argmax()

    @staticmethod
    def unlabelled(batch):
        return batch[:-1]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


class Prepares(Style):
    def __init__(self):
        super().__init__()
        self.net, self.seen = mlp(), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        x /= 4
        loss = F.cross_entropy(self(x + 1), y)
        self.log("loss", loss)
        self.seen.append(self.current_epoch)
        return {"loss": loss}

    def by_hand(self, batch):
        return D.Categorical(logits=self.net(batch[0] / 4 + 1)), batch[1]


class Hooked(Style):
    """It has no forward, and its inputs are prepared in a hook."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh()), nn.Linear(6, 3)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0] + (torch.randn_like(batch[0]) if self.trainer.training else 0), batch[1]

    def training_step(self, batch, batch_idx):
        return -self.head(self.body(batch[0])).log_softmax(1).gather(1, batch[1][:, None]).mean()

    def by_hand(self, batch):
        return D.Categorical(logits=self.head(self.body(2 * batch[0]))), batch[1]


class Augments(Prepares):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] / 4 + 1 + torch.randn_like(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0] / 4 + 1), batch[1]))


class TwoInputs(Style):
    @staticmethod
    def item():
        a, b = torch.randn(3), torch.randn(1)
        return a, b, (a.sum() * b > 0).float()

    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=1)

    def forward(self, a, b):
        return a.square(), self.net(torch.cat([a, b], 1))

    def training_step(self, batch, batch_idx):
        a, b, y = batch
        return F.binary_cross_entropy_with_logits(self(a, b)[1], y)

    def by_hand(self, batch):
        return D.Bernoulli(logits=self(*batch[:2])[1].flatten()), batch[2].flatten()


class Keywords(Style):
    @staticmethod
    def item():
        x = torch.randn(4)
        return {"features": x, "scale": torch.rand(1), "name": "a row", "answer": x[:3].argmax()}

    @staticmethod
    def unlabelled(batch):
        return {key: batch[key] for key in ("features", "scale")}

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, features, scale, **others):
        return {"hidden": features, "scores": F.log_softmax(self.net(features * scale), -1)}

    def training_step(self, batch, batch_idx):
        answer = batch.pop("answer")
        return F.nll_loss(self.forward(**batch)["scores"], answer)

    def by_hand(self, batch):
        return D.Categorical(logits=self(**batch)["scores"]), batch["answer"]


class UNet(Style):
    @staticmethod
    def item():
        image = torch.randn(1, 8, 8)
        return {"image": image, "mask": torch.where(image[0] < -1.5, 255, image[0].clamp(0, 2).round().long())}

    @staticmethod
    def unlabelled(batch):
        return {"image": batch["image"]}

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2, 2))
        self.last = nn.Conv2d(8, 3, 1)

    def forward(self, image):
        skip = self.first(image)
        return self.last(torch.cat([skip, self.middle(skip)], 1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch["image"]), batch["mask"], ignore_index=255)

    def by_hand(self, batch):
        kept = batch["mask"] != 255
        return D.Categorical(logits=self(batch["image"]).movedim(1, -1)[kept]), batch["mask"][kept]


class PackedTagger(Style):
    @staticmethod
    def item():
        words = torch.randint(9, [int(torch.randint(2, 9, ()))])
        return words, words % 3

    @staticmethod
    def collate(items):
        words, tags = zip(*items, strict=True)
        return pack_sequence(words, enforce_sorted=False), pad_sequence(tags, batch_first=True)

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 5), nn.Linear(5, 3)

    def forward(self, words):
        hidden, lengths = pad_packed_sequence(self.lstm(words._replace(data=self.embedding(words.data)))[0], True)
        return self.head(hidden), torch.arange(hidden.shape[1]) < lengths[:, None]

    def training_step(self, batch, batch_idx):
        logits, mask = self(batch[0])
        losses = F.cross_entropy(logits.view(-1, 3), batch[1].view(-1), reduction="none")
        return (losses * mask.view(-1)).sum() / mask.sum()

    def by_hand(self, batch):
        logits, mask = self(batch[0])
        return D.Categorical(logits=logits[mask]), batch[1][mask]


@dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor
    counts: torch.Tensor

    def to(self, device, **options):
        return Graphs(*(tensor.to(device) for tensor in vars(self).values()))


class GraphNetwork(Style):
    unlabelled = None

    @staticmethod
    def item():
        nodes = torch.randn(int(torch.randint(3, 8, ())), 4)
        return nodes, torch.randint(len(nodes), [2, 2 * len(nodes)]), (nodes[:, 0] > 0).sum().float()

    @staticmethod
    def collate(items):
        nodes, edges, counts = zip(*items, strict=True)
        sizes = torch.tensor(list(map(len, nodes)))
        edges = [own + start for own, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
        return Graphs(torch.cat(nodes), torch.cat(edges, 1), torch.repeat_interleave(sizes), torch.stack(counts))

    def __init__(self):
        super().__init__()
        self.message, self.head = mlp(4, 4), nn.Linear(4, 1)

    def forward(self, graphs):
        nodes = graphs.nodes.index_add(0, graphs.edges[1], self.message(graphs.nodes)[graphs.edges[0]]).tanh()
        return self.head(nodes.new_zeros(len(graphs.counts), 4).index_add(0, graphs.owner, nodes) / 4)[:, 0]

    def training_step(self, graphs, batch_idx):
        return -D.Poisson(self(graphs).exp()).log_prob(graphs.counts).mean()

    def by_hand(self, graphs):
        return D.Poisson(self(graphs).exp()), graphs.counts


class Squares(Style):
    @staticmethod
    def item():
        x = torch.randn(4)
        return x, x[:2] + 0.3 * torch.randn(2)

    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=2)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return ((batch[1] - self(batch[0])) ** 2).sum(1).mean() / (2 * 0.3**2)

    def by_hand(self, batch):
        return D.Normal(self(batch[0]).flatten(), 0.3), batch[1].flatten()


class LearnedNoise(Squares):
    def __init__(self):
        super().__init__()
        self.log_sigma = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1]) / (2 * self.log_sigma.exp() ** 2) + self.log_sigma

    def by_hand(self, batch):
        return D.Normal(self(batch[0]).flatten(), self.log_sigma.exp().item()), batch[1].flatten()


class Heteroscedastic(Squares):
    def forward(self, x):
        mean, raw = self.net(x).unbind(1)
        return mean, F.softplus(raw)

    def training_step(self, batch, batch_idx):
        mean, variance = self(batch[0])
        return F.gaussian_nll_loss(mean, batch[1][:, 0], variance)

    def by_hand(self, batch):
        mean, variance = self(batch[0])
        return D.Normal(mean, variance.sqrt()), batch[1][:, 0]


class Transformer(Style):
    @staticmethod
    def item():
        words = torch.randint(1, 20, [int(torch.randint(3, 9, ()))])
        return words, words[0] % 2

    @staticmethod
    def collate(items):
        from transformers import BatchEncoding

        words, labels = zip(*items, strict=True)
        ids = pad_sequence(words, batch_first=True)
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.stack(labels)})

    @staticmethod
    def unlabelled(batch):
        return {key: value for key, value in batch.items() if key != "labels"}

    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=20, max_position_embeddings=8, initializer_range=0.5, **sizes)
        self.model = transformers.BertForSequenceClassification(config)

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def by_hand(self, batch):
        return D.Categorical(logits=self.model(**batch).logits), batch["labels"]


STYLES = [
    *(Prepares, Hooked, Augments, TwoInputs, Keywords, UNet),
    *(PackedTagger, GraphNetwork, Squares, LearnedNoise, Heteroscedastic, Transformer),
]


def module_of(style, package):
    return type(style.__name__, (style, package.LightningModule), {})()


def loader_of(style, rows, batch_size=10, **options):
    return DataLoader([style.item() for _ in range(rows)], batch_size, collate_fn=style.collate, **options)
