"""SGHMC by BlackJAX, the better of a jitted step and a scan. It takes the arguments of in_torch.py."""

import json
import sys
import time
from functools import partial

import jax
import optax
from blackjax.sgmcmc import diffusions
from jax import numpy as jnp
from workloads import LR, MOMENTUM, PRIOR_PRECISION, QUALITIES, WORKLOADS, Race, load, report, seconds_per_step


def linear(weights, name, values):
    return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear_regression(weights, x, y):
    log_sigma = weights["likelihood.log_sigma"]
    return ((x @ weights["weight"] + weights["bias"])[:, 0] - y) ** 2 * jnp.exp(-2 * log_sigma) / 2 + log_sigma


def mnist_bnn(weights, images, labels):
    hidden = jax.nn.sigmoid(linear(weights, "hidden", images.reshape(len(images), -1) / 256))
    return optax.softmax_cross_entropy_with_integer_labels(linear(weights, "head", hidden), labels)


def cifar_cnn(weights, images, labels):
    values = (images[:, :30, :30].astype(jnp.float32) - 120) / 64
    for name in ("conv1", "conv2"):
        layout = ("NHWC", "HWIO", "NHWC")
        values = jax.lax.conv_general_dilated(values, weights[f"{name}.weight"], (1, 1), "VALID", None, None, layout)
        values = values + weights[f"{name}.bias"]
        values = jax.nn.relu(jax.lax.reduce_window(values, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"))
    hidden = jax.nn.relu(linear(weights, "hidden", values.reshape(len(values), -1)))
    return optax.softmax_cross_entropy_with_integer_labels(linear(weights, "head", hidden), labels)


def pmf(weights, pairs, ratings):
    users, items = pairs.T
    products = (weights["user_factors"][users] * weights["item_factors"][items]).sum(1)
    return 8 * (products + weights["user_bias"][users] + weights["item_bias"][items] - (ratings - 3.58) / 4) ** 2


def as_jax_keeps_it(name, tensor):
    if name.endswith("weight"):
        tensor = tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    return jnp.asarray(tensor.detach().numpy())


def data_for_jax(inputs, targets):
    return [jnp.asarray(part.numpy()) for part in (inputs.permute(0, 2, 3, 1) if inputs.ndim == 4 else inputs, targets)]


def sampler(workload, batch_size, lr, momentum, precision):
    """The step, its first state and the data."""
    model, inputs, targets = load(workload)
    weights = {name.removeprefix("network."): as_jax_keeps_it(name, p) for name, p in model.named_parameters()}
    nll, size, integrate = globals()[workload], len(targets), diffusions.sghmc(alpha=(1 - momentum) / lr**0.5)

    def log_posterior(weights, batch):
        squares = sum(precision(name) * jnp.sum(tensor**2) for name, tensor in weights.items())
        return -nll(weights, *batch).mean() - squares / (2 * size)

    def step(state, data):
        key, batch_key, noise_key = jax.random.split(state[0], 3)
        rows = jax.random.randint(batch_key, (batch_size,), 0, size)
        gradient = jax.grad(log_posterior)(state[1], data if batch_size == size else [part[rows] for part in data])
        return key, *integrate(noise_key, *state[1:], gradient, lr**0.5, 1 / size)

    return step, (jax.random.key(0), weights, jax.tree.map(jnp.zeros_like, weights)), data_for_jax(inputs, targets)


def race(workload, lr, most_steps):
    quality, test = QUALITIES[workload], data_for_jax(*load(workload, "test")[1:])
    step, state, data = sampler(workload, quality.batch_size, lr, quality.momentum, quality.precision)
    step, nll, judge, steps = jax.jit(step), jax.jit(globals()[workload]), Race(quality.nll, most_steps), 0
    while not (steps and judge.is_over(steps, partial(nll, state[1], *test))):
        for _ in range(quality.every):
            state = step(state, data)
        jax.block_until_ready(state)
        steps += quality.every


def main(workload, seconds):
    step, first, data = sampler(workload, WORKLOADS[workload].batch_size, LR, MOMENTUM, lambda name: PRIOR_PRECISION)

    def timed(steps, calls, length):
        state = jax.tree.map(jnp.copy, first)
        steps = jax.jit(steps, donate_argnums=0)

        def advance():
            nonlocal state
            for _ in range(calls):
                state = steps(state, data)
            jax.block_until_ready(state)
            return calls * length

        return seconds_per_step(advance, seconds / 2)

    length = 10_000 if workload == "linear_regression" else 10 if workload == "cifar_cnn" else 100

    def scan(state, data):
        return jax.lax.scan(lambda state, _: (step(state, data), None), state, length=length)[0]

    # Only the better way's start-up counts.
    started, results = time.perf_counter(), []
    for way in [(step, 50, 1), (scan, 1, length)]:
        before = time.perf_counter()
        each, spent = timed(*way)
        results.append((each, time.perf_counter() - before - spent, way[1] * way[2]))
    each, start_up, untimed_steps = min(results)
    report(each, time.perf_counter() - started - start_up, untimed_steps)


if __name__ == "__main__":
    _, workload, device, *numbers = sys.argv[1:]
    (race if device == "race" else main)(workload, *map(json.loads, numbers))
