"""The run in absolute steps: which have noise, and after which a draw is kept."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from sgmcmc.engine.schedules import Cyclical, Schedule
from sgmcmc.errors import SettingError


@dataclass
class Plan:
    """`segments` holds (last step + 1, draws) of the first run and of each extension."""

    schedule: Schedule
    burn_in: int
    segments: list[tuple[int, int]]

    def __post_init__(self) -> None:
        self.horizon, self.steps = self.segments[0][0], self.segments[-1][0]
        self._noisy = [span for span in self.schedule.noisy_spans(self.steps, self.horizon) if span]
        self._sampling = self.schedule.sampling_spans(self.steps, self.horizon)
        self._noisy_starts = [span.start for span in self._noisy]
        starts = [0] + [stop for stop, _ in self.segments]
        self.kept = [
            step
            for start, (stop, draws) in zip(starts, self.segments, strict=False)
            for step in _spread(draws, self._open_spans(start, stop))
        ]
        # Whatever is learned is frozen from the first step at which a draw could be kept.
        self.warm_up = next((span.start for span in self._open_spans(0, self.horizon)), self.horizon)

    @classmethod
    def new(
        cls, schedule: Schedule, steps: int, burn_in: float | None, samples: int | None, usual_samples: int | None
    ) -> "Plan":
        """Without `samples`, keep `usual_samples` if they fit; without those, the end of each cycle."""
        if burn_in is None:
            burn_in = 0 if isinstance(schedule, Cyclical) else 0.2
        first = int(burn_in * steps)
        spans = cls(schedule, first, [(steps, 0)])._open_spans(0, steps)
        room = sum(map(len, spans))
        if not room:
            raise SettingError(f"This plan keeps no sample: all {steps} steps are burn-in or exploration. Run longer.")
        return cls(schedule, first, [(steps, samples or min(usual_samples or len(spans), room))])

    def extended(self, steps: int, samples: int | None) -> "Plan":
        """The plan with steps appended, and draws at the same rate unless a larger total is given."""
        if steps < self.steps:
            raise SettingError(f"This run is planned for {self.steps} steps. It can be extended, not cut to {steps}.")
        given = samples is not None and samples not in (self.segments[0][1], len(self.kept))
        if given and (steps == self.steps or (samples or 0) < len(self.kept)):
            raise SettingError(
                f"samples is {len(self.kept)} in this run. It can only be raised, with the run's length."
            )
        if steps == self.steps:
            return self
        longer = Plan(self.schedule, self.burn_in, [*self.segments, (steps, 0)])
        before, added = (sum(map(len, longer._open_spans(*part))) for part in [(0, self.steps), (self.steps, steps)])
        draws = (samples or 0) - len(self.kept) if given else min(added, max(1, round(len(self.kept) * added / before)))
        return Plan(self.schedule, self.burn_in, [*self.segments, (steps, draws)])

    def lengthen(self, steps: int, samples: int | None = None) -> None:
        """Become the extended plan, for all who hold this one."""
        vars(self).update(vars(self.extended(steps, samples)))

    def is_sampling(self, step: int) -> bool:
        """Whether a draw could be kept at this step."""
        index = bisect_right(self._sampling, step, key=lambda span: span.start)
        return step >= self.burn_in and index > 0 and step in self._sampling[index - 1]

    def has_noise(self, step: int) -> bool:
        index = bisect_right(self._noisy_starts, step)
        return index > 0 and step in self._noisy[index - 1]

    def next_switch(self, step: int) -> int:
        """The first later step at which the noise goes on or off, or else the end."""
        index = bisect_right(self._noisy_starts, step)
        if self.has_noise(step):
            return self._noisy[index - 1].stop
        return self._noisy_starts[index] if index < len(self._noisy) else self.steps

    def phase(self, step: int) -> str:
        if step < self.burn_in:
            return "burn-in"
        action = "sampling" if any(step in span for span in self._sampling) else "exploring"
        return (
            f"cycle {self.schedule.cycle(step, self.horizon) + 1}, {action}"
            if isinstance(self.schedule, Cyclical)
            else action
        )

    def _open_spans(self, start: int, stop: int) -> list[range]:
        spans = (range(max(span.start, start, self.burn_in), min(span.stop, stop)) for span in self._sampling)
        return [span for span in spans if span]


def _spread(draws: int, spans: list[range]) -> list[int]:
    """Exactly so many steps, shared fairly among the spans, evenly spaced up to each one's last."""
    room = sum(map(len, spans))
    if draws > room:
        raise SettingError(
            f"samples={draws} does not fit: only {room} steps are past burn-in and exploration. "
            "Lower samples (on the command line, sampler.samples) or run longer."
        )
    if draws <= len(spans):
        return [span[-1] for span in spans[len(spans) - draws :]]
    totals = [(2 * draws * steps + room) // (2 * room) for steps in accumulate(map(len, spans))]
    shares = [total - before for before, total in zip([0, *totals], totals, strict=False)]
    return [
        span[(k + 1) * len(span) // share - 1] for span, share in zip(spans, shares, strict=True) for k in range(share)
    ]
