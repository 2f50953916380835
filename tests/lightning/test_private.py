"""If a new Lightning breaks one of these, the test's name says which function of `private.py` needs mending."""

import ast
from contextlib import ExitStack

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from helpers import QUIET, ROOT, Conjugate, regression_class

from sgmcmc.lightning import private


@pytest.fixture(params=[pytorch_lightning, lightning.pytorch], ids=lambda package: package.__name__)
def fitted(request):
    module, loader = regression_class(request.param)(Conjugate(outputs=1)), Conjugate(outputs=1).loader()
    trainer = request.param.Trainer(max_steps=1, limit_val_batches=0, precision="64-true", **QUIET)
    trainer.fit(module, loader, loader)
    return trainer, module, loader


def test_checkpoint_of(fitted):
    assert private.checkpoint_of(fitted[0])["global_step"] == 1


def test_given_train_loader_given_validation_loader_and_swap_train_loader(fitted):
    trainer, _, loader = fitted
    assert private.given_train_loader(trainer) is private.given_validation_loader(trainer) is loader
    assert private.swap_train_loader(trainer, [1]) is loader and private.given_train_loader(trainer) == [1]


def test_set_progress(fitted):
    trainer, module, _ = fitted
    module.automatic_optimization = False
    private.set_progress(trainer, 7, 3)
    assert (trainer.global_step, trainer.current_epoch) == (7, 3)
    module.automatic_optimization = True
    private.set_progress(trainer, 9)
    assert trainer.global_step == 9


def test_transferred(fitted):
    assert private.transferred(*fitted[:2], [torch.ones(1)])[0].dtype == torch.float64


def test_skip_validation_without_drawing(fitted):
    with ExitStack() as cleanup:
        private.skip_validation_without_drawing(fitted[0], cleanup)
        assert "increment_progress_to_evaluation_end" in vars(fitted[0].fit_loop.epoch_loop.val_loop)


def test_saves_by_step():
    saving = pytorch_lightning.callbacks.ModelCheckpoint
    assert private.saves_by_step(saving(every_n_train_steps=2)) and not private.saves_by_step(saving())


def test_no_other_file_reaches_into_lightning():
    owners = ("trainer", "module", "pl_module", "callback", "logger", "strategy")
    for path in set((ROOT / "src").rglob("*.py")) - {ROOT / "src/sgmcmc/lightning/private.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] in owners:
                is_private = node.attr.startswith("_") and not node.attr.startswith("__")
                assert not (is_private or node.attr.endswith("_loop")), (path, ast.unparse(node))
