"""How far a posterior's means and sds are from a reference's."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    means: np.ndarray
    sds: np.ndarray

    @classmethod
    def of_draws(cls, draws):
        """The numbers lie along the last axis."""
        draws = np.asarray(draws, float).reshape(-1, draws.shape[-1])
        return cls(draws.mean(0), draws.std(0, ddof=1))

    @classmethod
    def of_entries(cls, entries):
        """Each has a `mean` and an `sd`, as in summary.json and posteriordb's summaries."""
        return cls(*np.array([[entry["mean"], entry["sd"]] for entry in entries]).T)

    def against(self, reference):
        means, sds = (np.asarray(part, float) for part in reference)
        ratios = self.sds / sds
        worst = ratios[np.abs(np.log(ratios + 1e-30)).argmax()]
        return Agreement(float(np.abs((self.means - means) / sds).max()), float(worst), float(np.abs(ratios - 1).max()))


class Agreement(NamedTuple):
    mean_error: float  # The largest, in the reference's sds.
    sd_ratio: float  # The one that is the largest factor away from 1.
    sd_error: float  # The largest, as a fraction.

    def __str__(self):
        return f"means within {self.mean_error:.3f} sd, sds within {self.sd_error:.1%} (a ratio of {self.sd_ratio:.2f})"


def report(name, posterior, read, reference, seconds):
    """`read` gives, from the posterior, the draws that the reference knows."""
    agreement, ess = Moments.of_draws(read(posterior)).against(reference), posterior.summary["diagnostics"].get("ess")
    print(
        f"{name}: {agreement}, {ess or 0:,.0f} effective draws, {seconds:.0f} s of CPU; {posterior.verdict}", flush=True
    )
