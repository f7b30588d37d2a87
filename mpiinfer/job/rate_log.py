"""A rank's rate over time, in a number of samples that does not grow with the job."""

from mpiinfer.report.record import RateHistory

MAX_SAMPLES = 128
_FIRST_SAMPLE_SECONDS = 0.25


class RateLog:
    """Its clock runs only in the timed passes."""

    def __init__(self) -> None:
        self._width, self._now = _FIRST_SAMPLE_SECONDS, 0.0
        self._counts = [0.0] * MAX_SAMPLES
        self._longest = (0.0, 0.0, 0)  # of the slices: its seconds, its start and its inferences

    def add(self, inferences: int, seconds: float) -> None:
        """Spread a slice's inferences over the samples that it spans."""
        start, stop = self._now, self._now + seconds
        while stop >= self._width * MAX_SAMPLES:
            pairs = zip(self._counts[::2], self._counts[1::2], strict=True)
            self._counts = [*map(sum, pairs), *[0.0] * (MAX_SAMPLES // 2)]
            self._width *= 2
        for index in range(int(start / self._width), int(stop / self._width) + 1):
            within = min(stop, (index + 1) * self._width) - max(start, index * self._width)
            self._counts[index] += inferences * (within / seconds if seconds else 1)
        self._now, self._longest = stop, max(self._longest, (seconds, start, inferences))

    def history(self) -> RateHistory | None:
        """Whole samples only, so a very short job has none."""
        if not (whole := self._counts[: int(self._now / self._width)]):
            return None
        rates = [float(f"{count / self._width:.4g}") for count in whole]
        return RateHistory(self._width, rates, *self._longest)
