"""NumPyro's NUTS on the bundled linear models, which are written again here."""

import jax
import numpy as np
import numpyro
from numpyro import distributions as dist

PRIOR_SD = 2.5  # Of a logistic regression.


def on_a_table(config, train):
    """A long run in float64. The bias is last."""
    numpyro.enable_x64()
    schema, kind = config["schema"], config["model"].get("likelihood")
    x, y = np.column_stack([train.inputs, np.ones(len(train))]), train.targets.numpy()

    def model():
        flat = dist.ImproperUniform(dist.constraints.real, (), (x.shape[1],))
        output = x @ numpyro.sample(
            "weights", dist.Normal(0, PRIOR_SD).expand(x.shape[1:]) if "classes" in schema else flat
        )
        if "classes" in schema:
            law = dist.Bernoulli(logits=output)
        elif kind == "poisson":
            law = dist.Poisson(schema["offset"] * jax.numpy.exp(output))
        elif kind == "negative_binomial":
            law = dist.NegativeBinomial2(
                schema["offset"] * jax.numpy.exp(output), numpyro.sample("root", dist.Exponential(1)) ** -2
            )
        else:
            sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
            law = dist.Normal(schema["offset"] + schema["unit"] * output, schema["unit"] * sigma)
        numpyro.sample("y", law, obs=y)

    return _weights(numpyro.infer.NUTS(model, dense_mass=True), 1000, 6000)


def at_its_defaults(x, y, draws):
    """A logistic regression. The bias is first."""

    def model(x, y):
        weights = numpyro.sample("weights", dist.Normal(0, PRIOR_SD).expand([x.shape[1] + 1]))
        numpyro.sample("y", dist.Bernoulli(logits=weights[0] + x @ weights[1:]), obs=y)

    return _weights(numpyro.infer.NUTS(model), draws // 2, draws, jax.numpy.array(x), jax.numpy.array(y))


def _weights(kernel, warm_up, draws, *data):
    run = numpyro.infer.MCMC(kernel, num_warmup=warm_up, num_samples=draws, progress_bar=False)
    run.run(jax.random.key(0), *data)
    return np.array(run.get_samples()["weights"], dtype=float)
