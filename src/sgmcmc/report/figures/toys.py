"""Figures of the toy densities."""

import numpy as np
import torch
from scipy.linalg import solve_discrete_lyapunov

from sgmcmc.report.figures.drawing import Drawing, canvas
from sgmcmc.report.runs import StoredRun

COVARIANCE = np.array([[1, 0.9], [0.9, 1]])


def figure1(runs: list[StoredRun]) -> Drawing:
    figure, axes = canvas(width=7, height=4.4)
    edges, fine = np.linspace(-3, 3, 61), np.linspace(-3, 3, 6000, endpoint=False) + 0.0005
    density = np.exp(2 * fine**2 - fine**4)
    truth = density.reshape(60, -1).sum(1) / density.sum()
    axes.fill_between(fine, density / density.sum() * 1000, color="0.88", label="true density")
    rows = []
    for run in runs:
        draws = run.posterior.draws("theta").flatten().numpy()
        shares = np.histogram(draws, edges)[0] / len(draws)
        distance = (np.abs(shares - truth).sum() + 1 - shares.sum()) / 2
        axes.plot(edges[1:] - 0.05, shares * 10, label=f"{run.label} (TV {distance:.3f})", lw=1.3)
        rows.append({"sampler": run.label, "draws": len(draws), "total variation": float(distance)})
    axes.set(xlabel="θ", ylabel="density", xlim=(-2.2, 2.2), ylim=(0, 0.72))
    axes.legend(fontsize=8, ncols=2, loc="upper center")
    return figure, rows


def figure2(runs: list[StoredRun]) -> Drawing:
    figure, axes = canvas(1, len(runs), 2.9, 3.1, sharex=True, sharey=True, squeeze=False)
    rows = []
    for panel, run in zip(axes[0], runs, strict=True):
        path = run.posterior.draws("theta")[0, :, 0].numpy()
        theta, momentum = path[1:], np.diff(path) / run.config["sampler"]["kernel"]["epsilon"]
        colours = panel.scatter(theta[::5], momentum[::5], c=np.arange(0, len(theta), 5), s=2)
        panel.set(title=run.label, xlabel="θ", aspect="equal")
        energy = (theta**2 + momentum**2) / 2
        rows.append({"dynamics": run.label, "mean energy, last third": float(energy[-len(energy) // 3 :].mean())})
    axes[0, 0].set_ylabel("momentum r")
    figure.colorbar(colours, label="step", shrink=0.8)
    return figure, rows


def figure3(runs: list[StoredRun]) -> Drawing:
    figure, (left, right) = canvas(1, 2, 5, 4.2)
    rows = [_covariance_error(run) for run in runs if run.summary["chains"] > 1]
    for colour, label in enumerate(dict.fromkeys(row["sampler"] for row in rows)):
        keys = "autocorrelation time", "error", "standard error", "Lyapunov"
        time, error, se, exact = np.array([[row[key] for key in keys] for row in rows if row["sampler"] == label]).T
        left.errorbar(time, error, 2 * se, fmt="o", color=f"C{colour}", label=f"{label}, ± 2 s.e.", capsize=2)
        left.plot(time, exact, "x--", color=f"C{colour}", label=f"{label}, exact")
    left.set(xlabel="autocorrelation time", ylabel="mean absolute covariance error", yscale="log")
    left.legend()
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-3, 3, 101)]), -1)
    right.contour(*grid.T, ((grid @ np.linalg.inv(COVARIANCE)) * grid).sum(-1).T, [1, 4, 9], colors="0.7")
    for run in runs:
        if run.summary["chains"] == 1:
            right.plot(*run.posterior.draws("theta")[0].T, "o-", ms=3, lw=0.6, label=run.label)
    right.set(title="the first 50 draws", aspect="equal")
    right.legend()
    return figure, rows


def _covariance_error(run: StoredRun) -> dict:
    """Chains are independent, so their spread gives the Monte Carlo error and the autocorrelation time."""
    draws, kernel = run.posterior.draws("theta"), run.config["sampler"]["kernel"]
    each = (draws.mT @ draws).double().numpy() / draws.shape[1]
    # The chain is linear: (θ, v) ← A·(θ, v) + noise.
    step, momentum, eye = kernel["lr"], kernel.get("momentum", 0), np.eye(2)
    pull = step * np.linalg.inv(COVARIANCE)
    transition = np.block([[eye - pull, momentum * eye], [-pull, momentum * eye]])
    exact = solve_discrete_lyapunov(transition, 2 * step * (1 - momentum) * np.tile(eye, (2, 2)))[:2, :2]
    return {
        "sampler": run.label,
        "k": run.config["k"],
        "autocorrelation time": draws.shape[1] * draws.mean(1).square().mean().item() / each[:, [0, 1], [0, 1]].mean(),
        "error": np.abs(each.mean(0) - COVARIANCE).mean(),
        "standard error": each.std(0).mean() / len(each) ** 0.5,
        "Lyapunov": np.abs(exact - COVARIANCE).mean(),
    }


def gaussian_grid(runs: list[StoredRun]) -> Drawing:
    figure, axes = canvas(1, 2 * len(runs), 2.9, 3.2, sharex=True, sharey=True)
    rows = []
    for panels, run in zip(axes.reshape(-1, 2), runs, strict=True):
        draws = run.posterior.draws("theta")
        found = torch.stack([_modes_found(chain) for chain in draws])
        for panel, chains in zip(panels, (1, 4), strict=True):
            modes = found[: len(found) // chains * chains].unflatten(0, (-1, chains)).any(1).sum(1).double()
            se = modes.std().item() / len(modes) ** 0.5
            rows.append(
                {"sampler": run.label, "chains": chains, "modes found": modes.mean().item(), "standard error": se}
            )
            panel.plot(*np.meshgrid(*2 * [np.arange(-4, 5, 2)]), "+", color="0.6")
            panel.plot(*draws[:chains, ::10].flatten(0, 1).T, ".", ms=1, alpha=0.4)
            title = f"{run.label} × {chains}: {modes.mean():.1f} on average"
            panel.set(title=title, xlim=(-5.5, 5.5), ylim=(-5.5, 5.5), aspect="equal")
    return figure, rows


def _modes_found(chain: torch.Tensor) -> torch.Tensor:
    """A mode is found with over 100 draws within 0.25 of it."""
    nearest = (chain / 2).round().clamp(-2, 2)
    close = (chain - 2 * nearest).norm(dim=1) < 0.25
    return torch.bincount((5 * nearest[close, 0] + nearest[close, 1] + 12).long(), minlength=25) > 100
