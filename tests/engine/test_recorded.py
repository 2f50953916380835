"""What is done only for speed must change no result."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_draws, fit, summary
from scipy import stats
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, Gaussian, Posterior
from sgmcmc.cli.train import CONFIGS, train
from sgmcmc.data.tensors import Split
from sgmcmc.engine import noise
from sgmcmc.engine.recorded.compiled import pays
from sgmcmc.engine.recorded.rewrites import rewrites
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.zoo.images import cifar_cnn, cifar_resnet18


def photographs(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8, generator=generator).permute(0, 3, 1, 2)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        *((nn.MaxPool2d(2), (3, 4, height, width)) for height, width in [(2, 2), (6, 4), (7, 4), (5, 9)]),
        *((nn.MaxPool2d(*settings), (2, 3, 7, 7)) for settings in [(3,), (2, 1), (2, 2, 1), (2, 2, 0, 2)]),
        (nn.MaxPool2d(2, ceil_mode=True), (2, 3, 5, 5)),
        (nn.MaxPool2d(2), (3, 4, 4)),
        (nn.MaxPool1d(2), (3, 4, 6)),
        (nn.Conv1d(3, 4, 2), (5, 3, 6)),
        (nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), (5, 4, 7, 6)),
        (nn.Conv2d(4, 6, 3, bias=False), (5, 4, 7, 6)),
        (nn.Conv3d(2, 3, 2), (2, 2, 3, 4, 5)),
        (nn.ConvTranspose2d(2, 3, 2), (2, 2, 3, 4)),
        (nn.Linear(4, 3), (5, 4)),
        (nn.Linear(256, 256), (256, 256)),
        *((nn.Linear(*widths), (rows, widths[0])) for rows, *widths in [(256, 9, 16), (257, 9, 16), (300, 70, 1)]),
    ],
    ids=str,
)
def test_rewritten_operators_give_the_same_gradients(layer, shape, two_threads):
    def gradients(pixels):
        inputs = pixels.float().requires_grad_()
        outputs = layer(inputs)
        weights = torch.arange(outputs.numel()).view_as(outputs).sin()
        return outputs, *torch.autograd.grad((weights * outputs).sum(), [inputs, *layer.parameters()])

    torch.manual_seed(0)
    traced_on, pixels = torch.randint(3, (2, *shape), dtype=torch.uint8)  # Three values make many ties.
    torch.testing.assert_close(
        make_fx(gradients, rewrites(shape[0], True))(traced_on)(pixels),
        gradients(pixels),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize(
    "model", sorted({path.stem for path in (CONFIGS / "model").glob("*.yaml")} - {"cifar_resnet18"})
)
def test_every_bundled_model_can_be_recorded(model, chains, small_data, as_recorded, capsys):
    job = [f"model={model}", "sampler=sghmc", f"sampler.chains={chains}", "sampler.compile=true", "sampler.samples=1"]
    train([*job, "trainer.max_steps=4", "trainer.accelerator=cpu", "+trainer.limit_val_batches=0", "hydra.run.dir=run"])
    assert summary()["seconds"]["compiling"] > 0 and "not compiled" not in capsys.readouterr().out


@pytest.mark.usefixtures("small_data", "as_recorded", "two_threads")
@pytest.mark.parametrize(("model", "threads"), [("pmf", 1), ("mnist_bnn", 2)])
def test_cores_go_to_the_noise_only_without_matrix_products(model, threads, monkeypatch):
    seen, advance = set(), RecordedSteps.advance
    monkeypatch.setattr(RecordedSteps, "advance", lambda *args: seen.add(torch.get_num_threads()) or advance(*args))
    monkeypatch.setattr("sgmcmc.engine.recorded.cores.LARGE", 0)
    monkeypatch.setattr(noise, "CPU_CHUNK", 9000)
    job = [f"model={model}", "sampler=sgld", "sampler.kernel.lr=0.001", "trainer.max_steps=20", "sampler.samples=4"]
    for compile in ("true", "false"):
        train([*job, "trainer.accelerator=cpu", f"sampler.compile={compile}", f"hydra.run.dir=run_{compile}"])
    assert_same_draws(Posterior.load("run_true"), Posterior.load("run_false"), rtol=1e-4, atol=1e-5)
    assert (seen, torch.get_num_threads()) == ({threads}, 2)


def test_cifar_cnn_is_the_conventional_network():
    network, images = cifar_cnn(None).network, photographs(4)
    order = "pixels conv1 relu1 pool1 conv2 relu2 pool2 flatten hidden relu3 head"
    conventional = nn.Sequential(*map(network.get_submodule, order.split()))
    torch.testing.assert_close(network(images), conventional(images))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_convolutional_network_gives_the_same_chain(monkeypatch):
    taken, advance = [], RecordedSteps.advance
    monkeypatch.setattr(RecordedSteps, "advance", lambda *arguments: taken.append(advance(*arguments)) or taken[-1])

    def run(directory, compile):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(photographs(40), torch.arange(40) % 10), 8, shuffle=True)
        options = {"steps": 10, "samples": 2, "temperature": 1e-3, "trainer": {"accelerator": "cpu"}}
        return fit(cifar_cnn(Gaussian(0.1)), loader, SGHMC(0.003), directory=directory, compile=compile, **options)

    assert_same_draws(run("plain", False), run("compiled", True), rtol=1e-3, atol=1e-5)
    assert sum(taken) == 9


def test_a_middling_model_is_traced_without_a_compiler_and_gives_the_same_chain(monkeypatch):
    taken, advance = [], RecordedSteps.advance
    monkeypatch.setattr(RecordedSteps, "advance", lambda *arguments: taken.append(advance(*arguments)) or taken[-1])
    monkeypatch.setattr("sgmcmc.engine.recorded.compiled.TRACED_STEPS", 10)
    monkeypatch.delattr(torch._inductor, "standalone_compile")

    def run(compile):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(photographs(40), torch.arange(40) % 10), 8, shuffle=True)
        options = {"steps": 10, "samples": 2, "temperature": 1e-3, "trainer": {"accelerator": "cpu"}}
        model = cifar_cnn(Gaussian(0.1), dropout=0.1)
        return fit(model, loader, SGHMC(0.003), directory=str(compile), compile=compile, **options)

    assert_same_draws(run(False), run(None), rtol=1e-3, atol=1e-5)
    assert sum(taken) == 9


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_sweep_compiles_once():
    job = ["sampler=sghmc", "sampler.compile=true", "trainer.max_steps=20", "trainer.accelerator=cpu"]
    before = counters["inductor"].copy()
    train(["-m", *job, "lr_factor=1,2", "sampler.kernel.momentum=0.8,0.9", "hydra.sweep.dir=sweep"])
    used = counters["inductor"] - before
    assert used["fxgraph_cache_hit"] >= 3 and used["fxgraph_cache_hit"] + used["fxgraph_cache_miss"] == 4


@pytest.mark.parametrize(
    ("model", "steps", "chains", "channels_last", "compiled"),
    [
        (cifar_cnn, 50_000, 1, True, True),
        (cifar_cnn, 1_000, 1, True, False),
        (cifar_cnn, 50_000, 2, True, False),
        (cifar_cnn, 50_000, 1, False, False),
        (cifar_resnet18, 50_000, 1, True, False),
    ],
)
def test_convolutions_are_compiled_only_where_they_gain(model, steps, chains, channels_last, compiled):
    data = Split(photographs(2) if channels_last else photographs(2).contiguous(), torch.zeros(2))
    plan, weights = SimpleNamespace(horizon=steps), SimpleNamespace(size=150_000)
    chain = SimpleNamespace(
        state=SimpleNamespace(position=torch.zeros(chains), coordinates=None), setup=SimpleNamespace(plan=plan)
    )
    assert (
        pays(
            chain,
            SimpleNamespace(
                module=model(None), weights=weights, full_batch=False, data=data, order=SimpleNamespace(batch_size=32)
            ),
        )
        == compiled
    )


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(noise, "CPU_CHUNK", 9000)
    monkeypatch.setattr(noise, "PART", 500)


@pytest.mark.parametrize(("threads", "ahead"), [(1, True), (2, False), (2, True), (5, True)])
def test_noise_depends_on_nothing_but_the_seed_and_the_step(small_parts, monkeypatch, threads, ahead):
    like = torch.empty(2, 1500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = noise.Noise(like, 0).span(0, 30)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    source = noise.Noise(like, 0)
    assert torch.equal(source[4], expected[4])
    if ahead:
        source.draw_ahead(threads)
    jumps = torch.randint(25, (40,), generator=torch.Generator().manual_seed(0)).tolist()
    for step in [*range(4, 25), *jumps]:
        assert torch.equal(source.span(step, 1 + step % 5), expected[step : step + 1 + step % 5])


def test_the_parts_of_the_noise_are_independent_standard_normals(small_parts):
    parts = torch.cat([noise.Noise(torch.empty(2, 1500), seed).span(0, 12).reshape(-1, 500) for seed in (0, 1)])
    assert stats.kstest(parts.flatten(), "norm").pvalue > 0.001
    assert stats.kstest(1.05 * parts.flatten(), "norm").pvalue < 0.001
    assert parts.corrcoef().triu(1).abs().max() < 5 / 500**0.5  # Five standard errors, for ten thousand pairs.
