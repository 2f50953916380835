"""Losses as strangers write them: each gives the posterior of all its terms, or is refused by its cause."""

import threading
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.distributions as D
from helpers import StepByStep, assert_same_draws, errors_from, fit
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from sgmcmc import BAOAB, SGD, SGLD, BayesianModule, Categorical, Flat, Gaussian, Normal
from sgmcmc.errors import DivergenceError, SettingError

ROWS, TIME, CLASSES, SIGMA = 40, 4, 3, 0.7
ce, bce, mse = F.cross_entropy, F.binary_cross_entropy_with_logits, F.mse_loss


class Batch(dict):
    __getattr__ = dict.__getitem__


def make_rows():
    random = torch.Generator().manual_seed(3)
    tokens = torch.randint(CLASSES, (ROWS, TIME), generator=random)
    mask = torch.arange(TIME) < torch.randint(1, TIME + 1, (ROWS, 1), generator=random)
    fields = {
        "x": torch.randn(ROWS, TIME, 2, generator=random),
        "tokens": tokens,
        "mask": mask.float(),
        "padded": tokens.masked_fill(~mask, -100),
        "label": torch.randint(CLASSES, (ROWS,), generator=random),
        "rare": tokens[:, 0].masked_fill(torch.arange(ROWS) % 10 > 0, -100),
        "bits": torch.randint(2, (ROWS, TIME, CLASSES), generator=random).float(),
        "real": torch.randn(ROWS, TIME, CLASSES, generator=random),
        "soft": torch.randn(ROWS, CLASSES, generator=random).softmax(1),
        "weight": 0.5 + torch.rand(ROWS, generator=random),
    }
    return [{name: values[row] for name, values in fields.items()} for row in range(ROWS)]


DATA = make_rows()
KEPT = int(sum(row["mask"].sum() for row in DATA))
CELLS = ROWS * TIME * CLASSES


class Base(pl.LightningModule):
    def configure_optimizers(self):
        raise AssertionError("their optimiser is never built")


class Theirs(Base):
    """`loss` is given logits [batch, time, class], the batch and the module."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.log_sigma, self.loss = nn.Linear(2, CLASSES), nn.Parameter(torch.tensor(0.1)), loss

    def training_step(self, batch, index):
        arguments = self.linear(batch["x"]), Batch(batch), self
        return self.loss(*arguments[: self.loss.__code__.co_argcount])


def run(loss, directory="run", batch_size=12, collate=None, data=DATA, steps=5, **options):
    loader = DataLoader(data, batch_size, True, collate_fn=collate, generator=torch.Generator().manual_seed(0))
    return fit(Theirs(loss), loader, SGLD(0.05), steps=steps, burn_in=0, directory=directory, **options)


def assert_samples(posterior, total, size, **options):
    """The chain is that of `total`, a batch's summed negative log-likelihood, under a given N."""

    def scaled(z, b, m):
        return total(*(z, b, m)[: total.__code__.co_argcount]) / len(z) * (ROWS / size)

    assert posterior.target["num_data"] == size
    reference = run(scaled, "reference", num_data=size, generalised=True, **options)
    assert_same_draws(posterior, reference, rtol=1e-4, atol=1e-5)


def tokens(z, targets, **options):
    return ce(z.transpose(1, 2), targets, **options)


def each(z, b):
    return tokens(z, b.tokens, reduction="none")


def all_tokens(z, b):
    return each(z, b).sum()


def kept_tokens(z, b):
    return (each(z, b) * b.mask).sum()


def labels(z, b):
    return ce(z[:, 0], b.label, reduction="sum")


def all_bits(z, b):
    return bce(z, b.bits, reduction="sum")


def squares(z, b):
    return (z - b.real).square().sum() / (2 * SIGMA**2)


def kept_squares(z, b):
    return ((z - b.real).square() * b.mask[..., None]).sum() / (2 * SIGMA**2)


def learned_noise(z, b, m):
    return -D.Normal(z, m.log_sigma.exp()).log_prob(b.real).sum()


def known_variances(z, b):
    return -D.Normal(z, b.weight[:, None, None]).log_prob(b.real)


def counts(z, b):
    return (z.exp() - b.bits * z).sum()


def two_views(z, b):
    return (labels(z, b) + labels(z[:, 1:], b)) / 2


def mixup(loss, z, target):
    share, other = torch.rand(()).item(), torch.randperm(len(z))
    return share * loss(z, target) + (1 - share) * loss(z, target[other])


def sometimes_mixup(z, b):
    return mixup(ce, z[:, 0], b.label) if torch.rand(()) < 0.5 else ce(z[:, 0], b.label)


def gaussian(z, real):
    return F.gaussian_nll_loss(z, real, SIGMA**2)


def scaled_mse(z, real):
    return mse(z, real) / (2 * SIGMA**2)


LIKELIHOODS = {
    "tokens": (lambda z, b: ce(z.flatten(0, 1), b.tokens.flatten()), all_tokens, ROWS * TIME),
    "nll_loss": (lambda z, b: F.nll_loss(z.log_softmax(2).mT, b.tokens), all_tokens, ROWS * TIME),
    "gather": (lambda z, b: -z.log_softmax(2).gather(2, b.tokens[..., None]).mean(), all_tokens, ROWS * TIME),
    "one-hot": (lambda z, b: -(F.one_hot(b.tokens, 3) * z.log_softmax(2)).sum(2).mean(), all_tokens, ROWS * TIME),
    "Categorical": (lambda z, b: -D.Categorical(logits=z).log_prob(b.tokens).mean(), all_tokens, ROWS * TIME),
    "loop": (lambda z, b: sum(ce(z[:, t], b.tokens[:, t]) for t in range(TIME)) / TIME, all_tokens, ROWS * TIME),
    "sum, then mean": (lambda z, b: each(z, b).sum(1).mean(), all_tokens, ROWS),
    "mean times length": (lambda z, b: each(z, b).mean() * TIME, all_tokens, ROWS),
    "ignore_index": (lambda z, b: tokens(z, b.padded), kept_tokens, KEPT),
    "masked mean": (lambda z, b: (each(z, b) * b.mask).sum() / (b.mask.sum() + 1e-8), kept_tokens, KEPT),
    "selected": (lambda z, b: ce(z[b.mask > 0], b.tokens[b.mask > 0]), kept_tokens, KEPT),
    "selected terms": (lambda z, b: each(z, b)[b.mask > 0].mean(), kept_tokens, KEPT),
    "zeros in the mean": (lambda z, b: tokens(z, b.padded, reduction="none").mean(), kept_tokens, ROWS * TIME),
    "empty batches": (lambda z, b: ce(z[:, 0], b.rare), lambda z, b: ce(z[:, 0], b.rare, reduction="sum"), 4),
    "empty masks": (
        lambda z, b: (ce(z[:, 0], b.tokens[:, 0], reduction="none") * (b.rare >= 0)).sum() / (b.rare >= 0).sum(),
        lambda z, b: ce(z[:, 0], b.rare, reduction="sum"),
        4,
    ),
    "labels": (lambda z, b: bce(z, b.bits), all_bits, CELLS),
    "probabilities": (lambda z, b: F.binary_cross_entropy(z.sigmoid(), b.bits), all_bits, CELLS),
    "Independent": (lambda z, b: -D.Independent(D.Bernoulli(logits=z), 1).log_prob(b.bits).mean(), all_bits, 160),
    "written-out Bernoulli": (
        lambda z, b: -(b.bits * F.logsigmoid(z) + (1 - b.bits) * F.logsigmoid(-z)).mean(),
        all_bits,
        CELLS,
    ),
    "soft labels": (lambda z, b: ce(z[:, 0], b.soft), lambda z, b: ce(z[:, 0], b.soft, reduction="sum"), ROWS),
    "mse": (lambda z, b: scaled_mse(z, b.real), squares, CELLS),
    "gaussian_nll_loss": (lambda z, b: gaussian(z, b.real), squares, CELLS),
    "Normal": (lambda z, b: -D.Normal(z, SIGMA).log_prob(b.real).mean(), squares, CELLS),
    "standardised": (lambda z, b: 0.5 * (((b.real - z) / SIGMA) ** 2).mean(), squares, CELLS),
    "over rows": (lambda z, b: (z - b.real).square().sum() / (2 * SIGMA**2 * len(z)), squares, ROWS),
    "over cells": (lambda z, b: (z - b.real).square().sum() / (2 * SIGMA**2 * z.numel()), squares, CELLS),
    "masked squares": (lambda z, b: kept_squares(z, b) / b.mask.sum(), kept_squares, KEPT),
    "masked squares, one divisor": (
        lambda z, b: ((z - b.real).square() * b.mask[..., None]).sum() / (2 * SIGMA**2 * b.mask.sum()),
        kept_squares,
        KEPT,
    ),
    "masked residuals": (
        lambda z, b: ((z - b.real) * b.mask[..., None]).square().sum() / b.mask.sum() / (2 * SIGMA**2),
        kept_squares,
        KEPT,
    ),
    "known variances": (lambda z, b: known_variances(z, b).mean(), lambda z, b: known_variances(z, b).sum(), CELLS),
    "a noise level that changes": (
        lambda z, b, m: mse(z, b.real) / (2 + m.global_step),
        lambda z, b, m: mse(z, b.real, reduction="sum") / (2 + m.global_step),
        CELLS,
    ),
    "a penalty of zero": (lambda z, b, m: each(z, b).mean() + 0 * m.linear.weight.norm(), all_tokens, ROWS * TIME),
    "over the nominal batch size": (lambda z, b: labels(z, b) / 12, labels, ROWS),
    "learned noise": (
        lambda z, b, m: mse(z, b.real) / (2 * (2 * m.log_sigma).exp()) + m.log_sigma,
        learned_noise,
        CELLS,
    ),
    "poisson_nll_loss": (lambda z, b: F.poisson_nll_loss(z, b.bits), counts, CELLS),
    "Poisson": (lambda z, b: -D.Poisson(z.exp()).log_prob(b.bits).mean(), counts, CELLS),
    "sum of heads": (
        lambda z, b: ce(z[:, 0], b.label) + tokens(z, b.padded) + scaled_mse(z, b.real),
        lambda z, b: labels(z, b) + kept_tokens(z, b) + squares(z, b),
        CELLS,
    ),
    "average of heads": (
        lambda z, b: (gaussian(z, b.real) + bce(z, b.bits)) / 2,
        lambda z, b: squares(z, b) + all_bits(z, b),
        2 * CELLS,
    ),
    "stack of heads": (
        lambda z, b: torch.stack([scaled_mse(z[..., c], b.real[..., c]) for c in range(CLASSES)]).mean(),
        squares,
        CELLS,
    ),
    "joined views": (lambda z, b: ce(torch.cat([z[:, 0], z[:, 1]]), torch.cat([b.label, b.label])), two_views, ROWS),
    "repeated label": (lambda z, b: ce(z[:, :2].flatten(0, 1), b.label.repeat_interleave(2)), two_views, ROWS),
    "averaged views": (lambda z, b: (ce(z[:, 0], b.label) + ce(z[:, 1], b.label)) / 2, two_views, ROWS),
    "broadcast target": (
        lambda z, b: (z - b.real[:, :1]).square().mean() / (2 * SIGMA**2),
        lambda z, b: (z - b.real[:, :1]).square().sum() / (2 * SIGMA**2 * TIME),
        ROWS * CLASSES,
    ),
    "mixup": (sometimes_mixup, lambda z, b: sometimes_mixup(z, b) * len(z), ROWS),
    "mixup of squares": (
        lambda z, b: mixup(scaled_mse, z, b.real),
        lambda z, b: mixup(scaled_mse, z, b.real) * z.numel(),
        CELLS,
    ),
}


@pytest.mark.parametrize(("loss", "total", "size"), LIKELIHOODS.values(), ids=LIKELIHOODS)
def test_every_term_counts_once(loss, total, size):
    assert_samples(run(loss), total, size)


@pytest.mark.parametrize("trainer", [{"accumulate_grad_batches": 3}, {"precision": "64-true"}], ids=str)
def test_counts_that_vary_are_weighed_under_the_trainers_options(trainer):
    loss, total, size = LIKELIHOODS["sum of heads"]
    assert_samples(run(loss, trainer=trainer), total, size, trainer=trainer)


def test_time_first_batches_and_copies_made_by_the_loader():
    def time_first(rows):
        return {name: value.transpose(0, 1) for name, value in default_collate(rows).items() if value.ndim > 1}

    assert_samples(run(lambda z, b: tokens(z, b.padded), collate=time_first), kept_tokens, KEPT)
    twice = run(lambda z, b: ce(z[:, 0], b.label), "twice", collate=lambda rows: default_collate(rows * 2))
    assert twice.target["num_data"] == ROWS


def test_a_given_num_data_wins_and_is_never_rescaled():
    given = run(lambda z, b: tokens(z, b.padded), num_data=ROWS)
    doubled = run(lambda z, b: tokens(z, b.padded) * 2, "doubled", num_data=ROWS)
    assert given.target["num_data"] == ROWS and not torch.equal(*(p.draws("linear.bias") for p in (given, doubled)))
    assert_samples(given, lambda z, b: tokens(z, b.padded) * len(z), ROWS)


def test_n_is_the_same_for_every_seed_and_batch_size_and_a_misread_run_does_not_resume():
    loss, data = LIKELIHOODS["ignore_index"][0], DATA * 120
    sizes = {run(loss, f"{size}", size, data=data, seed=size).target["num_data"] for size in (500, 640)}
    assert len(sizes) == 1 and sizes.pop() == pytest.approx(120 * KEPT, rel=0.05)
    run(loss, num_data=ROWS)  # As a release that counted rows stored it.
    with pytest.raises(SettingError, match="different num_data"):
        run(loss, steps=10, ckpt_path="run/resume.ckpt")
    assert run(loss, steps=10, ckpt_path="run/resume.ckpt", num_data=ROWS).finished


def with_data(**fields):
    return [row | {name: values[at] for name, values in fields.items()} for at, row in enumerate(DATA)]


TRIALS = torch.randint(5, (ROWS, CLASSES), generator=torch.Generator().manual_seed(1)).float()
MORE = with_data(trials=TRIALS, ten=torch.cat([TRIALS[:, :2], 10 - TRIALS[:, :2].sum(1, keepdim=True)], 1))
NAMED = [row | {"file": "a.png"} for row in MORE]
each_ce, each_bce = partial(ce, reduction="none"), partial(bce, reduction="none")


def correlated(z, real, covariance=None):
    covariance = torch.tensor([[1, 0.5], [0.5, 1]]) if covariance is None else covariance
    return -D.MultivariateNormal(z[..., :2], covariance).log_prob(real[..., :2])


def sign_and_size(z, b):
    y = b.real[..., 0]
    return each_bce(z[..., 0], (y > 0).float()) - D.Exponential(z[..., 1].exp()).log_prob(y.abs())


def written_normal(z, real, sd):
    return 0.5 * ((z - real) / sd) ** 2 + sd.log()


def views(z):
    return torch.cat([z[:, 0], z[:, 1]])


def won(z):
    return torch.zeros(len(z), dtype=torch.long)


DISTINCT = {
    "a covariance in the step": lambda z, b: correlated(z, b.real),
    "a covariance for each row": lambda z, b: correlated(z, b.real, b.weight.view(-1, 1, 1, 1) * torch.eye(2)),
    "a flow's base in the step": lambda z: -D.Normal(torch.tensor([0.0]), torch.tensor([1.0])).log_prob(z),
    "a table of labels": lambda z, b: each_ce(z[:, 0], torch.tensor([0, 0, 1])[b.label]),
    "scattered labels": lambda z, b: each_ce(z[:, 0], torch.zeros(len(z), 3).scatter_(1, b.label[:, None], 1.0)),
    "ten trials": lambda z, b: each_ce(z[:, 0], b.ten),
    "unequal trials": lambda z, b: each_ce(z[:, 0], b.trials),
    "written-out multinomial": lambda z, b: -(b.ten * z[:, 0].log_softmax(1)).sum(1),
    "a bag of words": lambda z, b: -(F.one_hot(b.tokens, 3).sum(1) * z[:, 0].log_softmax(1)).sum(1),
    "proportions": lambda z, b: 10 * each_bce(z[:, 0], b.ten / 10),
    "two digits": lambda z, b: each_ce(z[:, 0], b.label // 2) + each_ce(z[:, 1], b.label % 2),
    "joined digits": lambda z, b: each_ce(views(z), torch.cat([b.label // 2, b.label % 2])),
    "sign and size": sign_and_size,
    "thresholds": lambda z, b: each_bce(z[:, 0], (b.label[:, None].expand(-1, 3) > torch.arange(3)).float()),
    "a repeated sd": lambda z, b: written_normal(z[:, 0], b.real[:, 0], b.weight[:, None].repeat(1, 3)),
    "targets through NumPy": lambda z, b: written_normal(z, torch.from_numpy(b.real.numpy()), b.weight[:, None, None]),
    "preferences": lambda z: each_ce(z[:, :2, 0], won(z)),
    "positives and negatives": lambda z: each_bce(views(z)[:, 0], torch.cat([torch.ones(len(z)), won(z)])),
}
TWO_COPIES = {
    "derived twice": lambda z, b: each_ce(views(z), torch.cat([b.label // 2, b.label // 2])),
    "one-hot": lambda z, b: each_ce(views(z), F.one_hot(b.label.repeat(2), 3).float()),
    "with noise": lambda z, b: (views(z) - (b.real[:, 0].repeat(2, 1) + 1e-4 * torch.randn(2 * len(z), 3))) ** 2 / 2,
    "events": lambda z, b: correlated(views(z), b.real[:, 0].repeat(2, 1)),
}


def assert_gradient(loss, total, data=MORE, directory="run"):
    """One step of descent on all the rows shows U's gradient, which must be that of `total`."""
    module, exact = Theirs(loss), Theirs(total)
    posterior = fit(
        module, DataLoader(data, ROWS, True), SGD(0.1, momentum=0), steps=1, prior=Flat(), directory=directory
    )
    exact.training_step(default_collate(data), 0).backward()
    gradient = (exact.linear.weight - module.linear.weight) * posterior.target["num_data"] / 0.1
    torch.testing.assert_close(gradient, exact.linear.weight.grad, rtol=1e-3, atol=0.01)


def reduced(terms, reduction):
    return lambda z, b: reduction(terms(*(z, b)[: terms.__code__.co_argcount]))


@pytest.mark.parametrize("data", [MORE, NAMED], ids=["tensors", "with file names"])
@pytest.mark.parametrize("terms", DISTINCT.values(), ids=DISTINCT)
def test_a_loss_is_not_scaled_down_without_copies_of_a_target(terms, data):
    assert_gradient(reduced(terms, torch.mean), reduced(terms, torch.sum), data)


@pytest.mark.parametrize("terms", TWO_COPIES.values(), ids=TWO_COPIES)
def test_copies_stay_copies_when_they_are_treated_alike(terms):
    assert_gradient(reduced(terms, torch.mean), reduced(terms, lambda values: values.sum() / 2))


def test_a_label_that_the_data_set_repeats_in_every_row_counts_once():
    def loss(z, b):
        return tokens(z, b.repeated)

    repeated = torch.stack([row["label"].repeat(TIME) for row in DATA])
    assert_gradient(loss, lambda z, b: loss(z, b) * ROWS, with_data(repeated=repeated))
    repeated[7, 0] = (repeated[7, 0] + 1) % CLASSES  # Labels that can differ are data, however seldom they do.
    assert_gradient(loss, lambda z, b: loss(z, b) * ROWS * TIME, with_data(repeated=repeated), "distinct")


def test_counts_are_no_weights_at_any_step():
    def split(z, b):
        return z[:, 0].exp().mean() - (b.trials * z[:, 0]).mean()

    assert_samples(run(split, data=MORE), lambda z, b: split(z, b) * len(z) * CLASSES, ROWS * CLASSES, data=MORE)
    multinomial = run(lambda z, b: ce(z[:, 0], b.trials), "multinomial", data=MORE)
    assert multinomial.target["num_data"] == ROWS


@pytest.mark.parametrize(
    ("loss", "cure", "variance"),
    [
        (lambda z, b: ((z - b.real) * (z - b.real)).mean(), r"bare mean.*mse / \(2", 1),
        (lambda z, b: ((z - b.real).abs() ** 2).mean(), r"bare mean.*mse / \(2", 1),
        (lambda z, b: (z - b.real).square().sum((1, 2)).mean() / (2 * 6), r"len\(y\) / \(2.0", 6),
        (lambda z, b: mse(z, b.real, reduction="sum") / (2 * 6 * len(z)), r"len\(y\) / \(2.0", 6),
        (lambda z, b: 0.5 * (z - b.real).square().sum((1, 2)).mean() / 12, "write 12.0", 12),
    ],
)
def test_a_noise_level_that_cannot_be_read_is_refused_with_a_cure_that_works(loss, cure, variance):
    def total(z, b):
        return (z - b.real).square().sum() / (2 * variance)

    with pytest.raises(SettingError, match=cure):
        assert_gradient(loss, total)
    assert_gradient(lambda z, b: (z - b.real).square().sum() / len(z) / (2.0 * variance), total, directory="cure")


def elbo(z, b):
    mean, log_variance = z[:, 0], z[:, 1]
    return (
        bce(z[:, 2], b.bits[:, 0], reduction="sum") - 0.5 * (log_variance - mean**2 - log_variance.exp()).sum()
    ) / len(z)


def focal(z, b):
    terms = each(z, b)
    return ((1 - (-terms).exp()) ** 2 * terms).mean()


def contrastive(z, b):
    return ce(z[:, 0] @ z[:, 1].T, torch.arange(len(z)))


def class_weights(z, b, *, reduction="mean"):
    return ce(z[:, 0], b.label, weight=torch.tensor([1.0, 4.0, 1.0]), reduction=reduction)


NO_LIKELIHOODS = {
    "class weights": (class_weights, "class weights"),
    "pos_weight": (lambda z, b: bce(z, b.bits, pos_weight=torch.tensor(3.0)), "pos_weight"),
    "weight=": (lambda z, b: bce(z, b.bits, weight=b.weight[:, None, None]), "weight for each row"),
    "row weights": (lambda z, b: (each(z, b) * b.weight[:, None]).sum() / b.weight.sum(), "weight for each row"),
    "weighted squares": (lambda z, b: ((z - b.real) ** 2 * b.weight[:, None, None]).mean() / 2, "unequally"),
    "mean of means": (lambda z, b: ((each(z, b) * b.mask).sum(1) / b.mask.sum(1)).mean(), "mean within each row"),
    "smoothing": (lambda z, b: tokens(z, b.padded, label_smoothing=0.1), "smooths"),
    "smoothed one-hot": (lambda z, b: ce(z[:, 0], F.one_hot(b.label, 3) * 0.9 + 0.1 / 3), "smooths"),
    "smoothed bits": (lambda z, b: bce(z, b.bits * 0.9 + 0.05), "smooths"),
    "focal": (focal, "focal"),
    "L2": (lambda z, b, m: each(z, b).mean() + 0.1 * m.linear.weight.square().sum(), "penalty on the parameters"),
    "L1": (lambda z, b, m: gaussian(z, b.real) + 0.01 * sum(p.abs().sum() for p in m.parameters()), "penalty"),
    "norm": (lambda z, b, m: scaled_mse(z, b.real) + m.linear.weight.norm(), "penalty"),
    "penalty in the mean": (lambda z, b, m: (each(z, b) + 0.1 * m.log_sigma**2).mean(), "penalty"),
    "penalty in a density": (
        lambda z, b, m: (-D.Normal(z, 1.0).log_prob(b.real) + 0.1 * m.linear.weight.square().sum()).mean(),
        "penalty",
    ),
    "output penalty": (lambda z, b: each(z, b).mean() + 1e-3 * z.square().mean(), "penalty on the network's outputs"),
    "auxiliary head": (lambda z, b: ce(z[:, 0], b.label) + 0.3 * gaussian(z, b.real), "heads unequally"),
    "contrastive": (contrastive, "contrastive"),
    "contrastive, positive first": (lambda z, b: ce(z[:, 0] @ z[:, 1].T, won(z)), "contrastive"),
    "ELBO": (elbo, "VAE's ELBO does, keep it"),
    "weighted one-hot": (lambda z, b: ce(z[:, 0], F.one_hot(b.label, 3) * torch.tensor([1.0, 4, 1])), "class weights"),
    "one large weight": (lambda z, b: bce(z, b.bits, weight=torch.full_like(b.bits, 10)), "weight for each row"),
    "pairs": (lambda z, b: (z[:, 0] @ z[:, 1].T - b.weight).square().mean() / 2, "contrastive"),
    "the batch's variance": (lambda z, b: mse(z, b.real) / (2 * b.real.var()), "computed from the batch"),
    "dice": (lambda z, b: 1 - 2 * (z.sigmoid() * b.bits).sum() / (z.sigmoid() + b.bits).sum(), "not a sum or a mean"),
    "written-out weights": (
        lambda z, b: -(4 * b.bits * F.logsigmoid(z) + (1 - b.bits) * F.logsigmoid(-z)).mean(),
        "class weights",
    ),
}


@pytest.mark.parametrize(("loss", "cause"), NO_LIKELIHOODS.values(), ids=NO_LIKELIHOODS)
def test_what_is_no_likelihood_is_refused_until_it_is_meant(loss, cause):
    with pytest.raises(SettingError, match=f"{cause}.*generalised=True"):
        run(loss)
    assert run(loss, generalised=True, steps=2).finished


def test_a_generalised_loss_keeps_its_weights():
    mean_weight = sum(4 if row["label"] == 1 else 1 for row in DATA) / ROWS
    assert_samples(
        run(class_weights, generalised=True), lambda z, b: class_weights(z, b, reduction="sum") / mean_weight, ROWS
    )


def test_smoothed_tokens_all_count_and_a_contrastive_row_counts_once():
    smoothed = run(NO_LIKELIHOODS["smoothing"][0], generalised=True)
    assert_samples(smoothed, lambda z, b: tokens(z, b.padded, label_smoothing=0.1, reduction="sum"), KEPT)
    assert run(contrastive, "pairs", generalised=True).target["num_data"] == ROWS
    assert run(NO_LIKELIHOODS["dice"][0], "dice", generalised=True).target["num_data"] == ROWS


def test_a_penalty_is_the_only_prior_and_no_batchs_count_scales_it():
    def penalty(m):
        return 0.1 * m.linear.weight.square().sum()

    def loss(z, b, m):
        return tokens(z, b.padded) + penalty(m)

    with pytest.raises(SettingError, match="two priors"):
        run(loss, generalised=True, prior=Gaussian())
    total = lambda z, b, m: kept_tokens(z, b) + penalty(m) * KEPT * len(z) / ROWS  # noqa: E731
    assert_samples(run(loss, generalised=True), total, KEPT)


def test_a_loss_that_ignores_the_batch_is_a_density_unless_it_is_a_mean_over_other_data():
    assert run(lambda z, b: 0 * z.sum(), "nothing").target["num_data"] == ROWS
    assert run(lambda z, b, m: m.log_sigma**2, "density").target["num_data"] == ROWS
    with pytest.raises(SettingError, match=r"not come from the batch.*num_data"):
        run(lambda z, b, m: bce(m.log_sigma.expand(12), DATA[0]["bits"].flatten()))


def test_weights_that_appear_only_later_are_refused_then():
    with pytest.raises(SettingError, match="unequally"):
        run(lambda z, b, m: (each(z, b) * b.weight[:, None] ** min(m.global_step, 1)).mean())


def test_a_module_with_a_lock_and_state_from_its_hooks_is_read_and_sees_no_trial():
    class Stateful(Theirs):
        def on_train_epoch_start(self):
            self.seen = []

        def training_step(self, batch, index):
            self.seen.append(index)
            return super().training_step(batch, index)

    module = Stateful(LIKELIHOODS["tokens"][0])
    module.lock = threading.Lock()
    assert fit(module, DataLoader(DATA, 20), SGLD(0.01), steps=2).target["num_data"] == ROWS * TIME
    assert module.seen == [0, 1]


def test_a_step_may_take_its_labels_out_of_a_streams_batch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA)

    class Popping(Theirs):
        def training_step(self, batch, index):
            return tokens(self.linear(batch["x"]), batch.pop("padded"))

    assert fit(Popping(None), DataLoader(Stream(), 20), SGLD(0.01), steps=2, num_data=KEPT).finished
    sized = type("Sized", (Stream,), {"__len__": lambda self: ROWS})()
    assert fit(Popping(None), DataLoader(sized, 20), SGLD(0.01), steps=2, directory="sized").target["num_data"] == KEPT


def test_a_compiled_module_is_read_as_the_plain_one():
    loader = DataLoader(DATA, 12, True, generator=torch.Generator().manual_seed(0))
    module = Theirs(None)
    compiled = torch.compile(lambda z, targets: tokens(z, targets), backend="aot_eager")
    module.loss = lambda z, b: compiled(z, b.tokens)
    assert_samples(fit(module, loader, SGLD(0.05), steps=5, burn_in=0), all_tokens, ROWS * TIME)
    with pytest.raises(SettingError, match="Compile the network alone"):
        run(lambda z, b: compiled(z, b.padded), "padded")


class LogOdds(Base):
    def __init__(self, loss):
        super().__init__()
        self.theta, self.loss = nn.Parameter(torch.tensor(-1.4)), loss

    def training_step(self, y, index):
        return self.loss(self.theta.expand(y.shape), y)


def ignoring(theta, y):
    return ce(torch.stack([torch.zeros_like(theta), theta], 1), y.long())


@pytest.mark.parametrize("padded", [False, True], ids=["four tokens a row", "ignore_index on three quarters"])
def test_one_log_odds_matches_quadrature(padded):
    y = (torch.arange(200) < 40).float()
    y = torch.cat([y, torch.full((600,), -100.0)]) if padded else y
    y = y[torch.randperm(len(y))].view(50, -1)
    grid = torch.linspace(-4, 1, 2001).double()
    density = (40 * grid - 200 * F.softplus(grid) - grid**2 / 200).softmax(0)
    mean = density @ grid
    sd = (density @ (grid - mean) ** 2).sqrt()

    def squares(directory, steps, **options):
        module = LogOdds(ignoring if padded else bce)
        options |= {"burn_in": 0.05, "samples": steps // 4, "prior": Gaussian(10.0), "directory": directory}
        draws = fit(module, DataLoader(y, 50), BAOAB(3.0, 0.3), steps=steps, **options).draws("theta")
        return ((draws - mean) / sd).square()

    assert errors_from(squares("read", 600), 1) < 3.5
    assert errors_from(squares("misread", 200, num_data=800 if padded else 50), 1) > 3.5


def test_gpt2_with_padding_and_a_per_pixel_model_run_unchanged(capsys):
    transformers = pytest.importorskip("transformers")

    class Language(Base):
        def __init__(self):
            super().__init__()
            config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
            config.bos_token_id = config.eos_token_id = 0
            self.model = transformers.GPT2LMHeadModel(config)

        def training_step(self, batch, index):
            return self.model(**batch).loss

    def pad(texts):
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        fields = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
        return transformers.BatchEncoding(fields)

    texts = [torch.randint(1, 20, (2 + row % 7,)) for row in range(30)]
    posterior = fit(Language(), DataLoader(texts, 8, True, collate_fn=pad), SGLD(0.01), steps=4, verbose=True)
    assert posterior.target["num_data"] == sum(len(text) - 1 for text in texts)
    assert "on average 3.833 terms for each row" in capsys.readouterr().out

    class Segmenter(Base):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1))

        def training_step(self, batch, index):
            return ce(self.net(batch[0]), batch[1], ignore_index=255)

    masks = torch.tensor([0, 1, 2, 255])[torch.randint(4, (20, 6, 6))]
    loader = DataLoader(list(zip(torch.randn(20, 1, 6, 6), masks, strict=True)), 8, True)
    assert fit(Segmenter(), loader, SGLD(0.01), steps=3, directory="pixels").target["num_data"] == (masks < 3).sum()


def pairs():
    x = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(0))
    return DataLoader(torch.utils.data.TensorDataset(x, (x > 0).long().sum(1)), 10, True)


def test_a_bayesian_modules_own_loss_is_read_too():
    def sample(loss, directory, **options):
        module = type("Sub", (BayesianModule,), {"loss": loss})(nn.Linear(2, 3), Categorical())
        return fit(module, pairs(), SGLD(0.01), steps=3, directory=directory, **options)

    assert sample(lambda self, x, y: ce(self(x), y), "resident", chains=2).target["num_data"] == ROWS
    halved = sample(lambda self, x, y: ce(self(x), y) / 2, "halved")
    assert halved.target["num_data"] == 2 * ROWS
    with pytest.raises(SettingError, match="smooths"):
        sample(lambda self, x, y: ce(self(x), y, label_smoothing=0.1), "smoothed")


@pytest.mark.parametrize("callbacks", [[], [StepByStep()]], ids=["resident", "closure"])
@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sigmoid()], ids=str)
def test_a_network_that_ends_in_probabilities_is_refused(last, callbacks):
    module = BayesianModule(nn.Sequential(nn.Linear(2, 3), last), Categorical())
    with pytest.raises(SettingError, match=f"ends in a {type(last).__name__.lower()}"):
        fit(module, pairs(), SGLD(0.01), steps=2, trainer={"callbacks": callbacks})


@pytest.mark.parametrize(
    ("forward", "loss", "likelihood", "message"),
    [
        (lambda z: z.softmax(1), lambda p, y: F.nll_loss(p.log(), y), Categorical(), "ends in a softmax"),
        (lambda z: z, lambda z, y: ce(z / 2, y), Categorical(), "does not reproduce"),
        (lambda z: z[:, 0], lambda z, y: scaled_mse(z, y.float()), Normal(2 * SIGMA), "does not reproduce"),
        (lambda z: z[:, 0], lambda z, y: scaled_mse(z, y.float()), Normal(SIGMA), None),
        (lambda z: z.log_softmax(1), F.nll_loss, Categorical(), None),
    ],
)
def test_a_likelihood_for_scoring_must_reproduce_the_loss(forward, loss, likelihood, message):
    class Scored(Theirs):
        def forward(self, x):
            return forward(self.linear(x))

        def training_step(self, batch, index):
            return loss(self(batch[0]), batch[1])

    if message is None:
        assert fit(Scored(None), pairs(), SGLD(0.01), steps=2, likelihood=likelihood).finished
        return
    with pytest.raises(SettingError, match=message):
        fit(Scored(None), pairs(), SGLD(0.01), steps=2, likelihood=likelihood)


def flow(z, b, m, size):
    """An affine coupling of `size` numbers: its output, and each one's log-scale."""
    x, shift, scale = b.real[:, :size, 0], z[:, :size, 0], 2 * z[:, :size, 1].tanh()
    return (x - shift) * scale.exp(), scale


def mixed_flow(z, b, m, size):
    """Its output has passed through a matrix, so it shows nothing of the data's elements."""
    out, scale = flow(z, b, m, size)
    return out @ torch.eye(size).flip(0) @ torch.eye(size + 1)[:-1] @ torch.eye(size + 1)[:, :-1], scale[:, 1:]


BASE = D.Normal(0.0, 1.0)
FLOWS = {
    "summed": lambda u, s, d: (0.5 * u.pow(2).sum(1) - s.sum(1)).mean(),
    "summed, with a base": lambda u, s, d: -(BASE.log_prob(u).sum(1) + s.sum(1)).mean(),
    "halved outside": lambda u, s, d: (u.pow(2).sum(1) - 2 * s.sum(1)).mean() / 2,
    "per dimension": lambda u, s, d: (0.5 * u.pow(2).sum(1) - s.sum(1)).mean() / d,
    "with a base": lambda u, s, d: -(BASE.log_prob(u).sum(1) + s.sum(1)).mean() / d,
    "before the mean": lambda u, s, d: (-(BASE.log_prob(u).sum(1) + s.sum(1)) / d).mean(),
    "in bits": lambda u, s, d: (0.5 * (u * u).sum(1) - s.sum(1)).mean() / (d * 0.693147),
    "nats to bits": lambda u, s, d: (0.5 * (u * u).sum(1) - s.sum(1)).mean() / 0.693147,
    "over numel": lambda u, s, d: (0.5 * u.square().sum(1) - s.sum(1)).sum() / u.numel(),
    "inside": lambda u, s, d: (0.5 * u.square().mean(1) - s.sum(1) / d).mean(),
    "inside, with a base": lambda u, s, d: -(BASE.log_prob(u).mean(1) + s.sum(1) / d).mean(),
    "apart": lambda u, s, d: 0.5 * u.square().mean() - s.sum(1).mean() / d,
    "apart, with a base": lambda u, s, d: -BASE.log_prob(u).mean() - s.sum(1).mean() / d,
    "apart, by a float": lambda u, s, d: (0.5 * u.square().sum(1).mean() - s.sum(1).mean()) / float(d),
    "totals": lambda u, s, d: (0.5 * u.square().sum() - s.sum()) / u.numel(),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("transform", [flow, mixed_flow])
@pytest.mark.parametrize("name", FLOWS)
def test_a_flows_loss_per_dimension_is_sampled_untempered_or_refused(name, transform, size):
    def total(z, b, m):
        out, scale = transform(z, b, m, size)
        return 0.5 * out.square().sum() - scale.sum()

    try:
        assert_gradient(lambda z, b, m: FLOWS[name](*transform(z, b, m, size), size), total)
    except SettingError as error:
        assert not name.startswith(("summed", "halved")), error


def test_a_scaled_density_is_refused_with_a_cure_that_works():
    def mixture(z, b):
        return -(-0.5 * (z - b.real).square().sum(1)).logsumexp(1)

    for divided in (lambda z, b: mixture(z, b).mean() / 4, lambda z, b: (z.exp() - b.bits * z).mean() / 2.5):
        with pytest.raises(SettingError, match=r"per dimension.*num_data"):
            run(divided)
    cured = run(lambda z, b: mixture(z, b).mean() / 4, num_data=4 * ROWS)
    assert_samples(cured, lambda z, b: mixture(z, b).sum(), 4 * ROWS)


def log_variance(z, b, m):
    return (z[..., 0] - b.real[..., 0]) ** 2 * (-z[..., 1]).exp() + z[..., 1]


def variance(z, b, m):
    var = F.softplus(z) + 0.01
    return 0.5 * ((z - b.real).square() / var + var.log())


WRITTEN = {
    "Poisson": lambda z, b, m: z.exp() - b.bits * z,
    "logistic": lambda z, b, m: F.softplus(z) - b.bits * z,
    "margin": lambda z, b, m: F.softplus((1 - 2 * b.bits) * z),
    "mixture": lambda z, b, m: -(-0.5 * (z - b.real).square()).logsumexp(2),
    "standardised": lambda z, b, m: 0.5 * ((z - b.real) / m.log_sigma.exp()) ** 2 + m.log_sigma,
    "sd": lambda z, b, m: (z - b.real) ** 2 / (2 * m.log_sigma.exp() ** 2) + m.log_sigma.exp().log(),
    "Laplace": lambda z, b, m: (z - b.real).abs() / m.log_sigma.exp() + m.log_sigma,
    "Student": lambda z, b, m: 2.5 * (((z - b.real) / m.log_sigma.exp()) ** 2 / 4).log1p() + m.log_sigma,
    "log variance": lambda z, b, m: log_variance(z, b, m) / 2,
    "variance": variance,
}
MULTIPLES = {
    "outside": lambda terms: 2 * terms.mean(),
    "inside": lambda terms: (terms * 3).mean(),
    "the batch's size": lambda terms: terms.mean() * len(terms),
    "all the rows": lambda terms: terms.sum() * (ROWS / len(terms)),
}


@pytest.mark.parametrize("terms", WRITTEN.values(), ids=WRITTEN)
def test_a_written_out_density_is_sampled_as_it_is_and_refused_when_multiplied(terms):
    assert_gradient(lambda z, b, m: terms(z, b, m).mean(), lambda z, b, m: terms(z, b, m).sum())
    for name, multiple in MULTIPLES.items():
        with pytest.raises(SettingError, match=r"scaled by a constant|summed over the batch"):
            run(lambda z, b, m: multiple(terms(z, b, m)), name, data=MORE)  # noqa: B023


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, b, m: log_variance(z, b, m).mean(),
        lambda z, b, m: mse(z, b.real) * (-m.log_sigma).exp() + m.log_sigma,
        lambda z, b, m: ((z - b.real) ** 2 / z.exp()).mean() + z.mean(),
        lambda z, b, m: 2 * (z[:, 0].exp().mean() - (b.trials * z[:, 0]).mean()),
        lambda z, b, m: scaled_mse(z, b.real) * len(z),
    ],
)
def test_a_gaussian_without_its_half_and_other_multiples_are_refused(loss):
    with pytest.raises(SettingError, match=r"Gaussian's 1/2|summed over the batch"):
        run(loss, data=MORE)


@pytest.mark.parametrize(
    "terms",
    [
        lambda z, b: 10 * F.softplus(z[:, 0]) - b.ten * z[:, 0],
        lambda z, b: 2.5 * ((z - b.real) ** 2 / 4).log1p(),
        lambda z, b: -3 * (z - b.real).cos(),
    ],
    ids=["binomial", "Student", "von Mises"],
)
def test_a_factor_that_belongs_to_a_density_is_kept(terms):
    assert_gradient(reduced(terms, torch.mean), reduced(terms, torch.sum))


def test_a_divergence_that_a_torch_distribution_sees_first_gets_a_cure():
    def sample(directory, **options):
        module = Theirs(lambda z, b: -D.Normal(z[..., 0], z[..., 1].exp(), **options).log_prob(b.real[..., 0]).mean())
        fit(module, DataLoader(DATA, 10, True), SGLD(1e3), steps=50, directory=directory)

    with pytest.raises(ValueError, match=r"(?s)Expected parameter.*probably diverged.*lower lr"):
        sample("checked", validate_args=True)  # Any use of torch.compile turns the default off.
    with pytest.raises(DivergenceError, match="lower lr"):
        sample("unchecked", validate_args=False)
