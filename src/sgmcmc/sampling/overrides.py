"""What a warm-up settled on, as command-line arguments that repeat it."""

from sgmcmc.adapt import choices
from sgmcmc.sampling.run import Run


def overrides(run: Run) -> str:
    """A run with an accept step gets no lr, which would rule that step out."""
    scales = scale_overrides(run)
    if not run.automatic:
        return " ".join(scales)
    if run.tuning == "microcanonical":
        chains = len(run.weights.position)
        error = f"sampler.kernel.energy_error={choices.NETWORK_ERROR}"
        return " ".join(["sampler=mclmc", error, f"sampler.chains={chains}", *scales])
    chosen = {
        "kernel.lr": None if run.is_exact else f"{run.chain.lr:.3g}",
        "kernel.momentum": f"{run.momentum:.3g}",
        "mass": run.settings.learned_mass,
        "control_variates": str(bool(run.chain.state.data.anchor)).lower(),
        "chains": len(run.weights.position),
    }
    return " ".join(["sampler=auto", *(f"sampler.{key}={value}" for key, value in chosen.items() if value), *scales])


def scale_overrides(run: Run) -> list[str]:
    """For the prior's learned scales, if any. One list cannot stand for those of several patterns."""
    if run.weights.prior.text.count("std='auto'") > 1:
        return [f"prior={{{run.prior_text}}}"]
    learned = run.chain.state.prior.scales
    return [f"model.prior.std=[{','.join(map(str, learned))}]"] * bool(learned)
