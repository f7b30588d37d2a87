"""The report's tables of ranks: a row each, or for a large job the hosts and the outliers."""

from statistics import median_low

from mpiinfer.report.layout import Column, group_by, table
from mpiinfer.report.record import RankRecord
from mpiinfer.support.formatting import counted, rate, shortened
from mpiinfer.support.timing import PHASES, Phase

MAX_ROWS = 32
_MAX_OUTLIERS = 8
_OUTLYING = 0.1  # of the median
_MAX_HOST_LENGTH = 32


def rank_tables(ranks: list[RankRecord], is_streamed: bool) -> list[list[str]]:
    if len(ranks) > MAX_ROWS:
        return [_hosts(ranks), _spread_of_phases(ranks), _outliers(ranks)]
    phases = [Column(p, [f"{rank.seconds[p]:.3f}" for rank in ranks]) for p in _phases(ranks)]
    iterations, *work = _work_columns(ranks)
    return [
        table(_numbers(ranks), [*_place_columns(ranks), *[iterations] * (not is_streamed), *work]),
        ["Seconds by phase", *table(_numbers(ranks), phases)],
    ]


def _numbers(ranks: list[RankRecord]) -> Column:
    return Column("Rank", [str(rank.rank) for rank in ranks])


def _short(host: str) -> str:
    return shortened(host, _MAX_HOST_LENGTH)


def _phases(ranks: list[RankRecord]) -> list[Phase]:
    """The phases that any rank had. A CPU has no copies, for one."""
    return [phase for phase in PHASES if any(rank.seconds[phase] for rank in ranks)]


def _place_columns(ranks: list[RankRecord]) -> list[Column]:
    devices = [f"GPU {rank.gpu.index}" if rank.gpu else rank.device for rank in ranks]
    return [
        Column("Host", [_short(rank.host) for rank in ranks], is_text=True),
        Column("Local", [str(rank.local_rank) for rank in ranks]),
        Column("Device", devices, is_text=True),
    ]


def _work_columns(ranks: list[RankRecord]) -> list[Column]:
    def iterations(count: float) -> str:
        return f"{count:,}" if isinstance(count, int) else f"{count:,.2f}"

    return [
        Column("Iterations", [iterations(rank.iterations) for rank in ranks]),
        Column("Inferences", [f"{rank.inferences:,}" for rank in ranks]),
        Column("Rate/s", [rate(rank.inferences_per_second) for rank in ranks]),
    ]


def _inference(rank: RankRecord) -> float:
    return rank.seconds["inference"]


def _hosts(ranks: list[RankRecord]) -> list[str]:
    hosts = group_by(ranks, lambda rank: rank.host)
    slowest = {host: max(map(_inference, members)) for host, members in hosts.items()}
    shown, title = list(hosts), "By host"
    if len(shown) > MAX_ROWS:
        shown = sorted(hosts, key=lambda host: -slowest[host])[:_MAX_OUTLIERS]
        title = f"The {len(shown)} slowest of {len(hosts):,} hosts"

    work = {host: sum(rank.inferences for rank in hosts[host]) for host in shown}
    columns = [
        Column("Ranks", [f"{len(hosts[host]):,}" for host in shown]),
        Column("On GPUs", [f"{sum(bool(r.gpu) for r in hosts[host]):,}" for host in shown]),
        Column("Inferences", [f"{work[host]:,}" for host in shown]),
        Column("Rate/s", [rate(slowest[host] and work[host] / slowest[host]) for host in shown]),
        Column("Slowest, s", [f"{slowest[host]:.3f}" for host in shown]),
    ]
    return [title, *table(Column("Host", list(map(_short, shown)), is_text=True), columns)]


def _spread_of_phases(ranks: list[RankRecord]) -> list[str]:
    def column(phase: Phase) -> Column:
        seconds = [rank.seconds[phase] for rank in ranks]
        figures = [f"{pick(seconds):.3f}" for pick in (min, median_low, max)]
        return Column(phase, [*figures, str(ranks[seconds.index(max(seconds))].rank)])

    key = Column("", ["least", "median", "most", "on rank"], is_text=True)
    return ["Seconds by phase", *table(key, map(column, _phases(ranks)))]


def _outliers(ranks: list[RankRecord]) -> list[str]:
    """Ranks far from the median, by rate: in a tiny job one share may be twice another."""
    working = [rank for rank in ranks if rank.inferences_per_second]
    usual = median_low([rank.inferences_per_second for rank in working] or [0])
    ratios = {rank.rank: rank.inferences_per_second / usual for rank in working}
    odd = [rank for rank in working if abs(ratios[rank.rank] - 1) > _OUTLYING]
    limit = f"{_OUTLYING:.0%} from the median rate, {rate(usual)}/s"
    if not odd:
        return [f"No rank is more than {limit}"]
    shown = sorted(odd, key=lambda rank: ratios[rank.rank])[:_MAX_OUTLIERS]
    columns = [
        *_place_columns(shown),
        Column("Rate/s", [rate(rank.inferences_per_second) for rank in shown]),
        Column("Of median", [f"{ratios[rank.rank]:.1%}" for rank in shown]),
    ]
    title = f"{counted(len(odd), 'rank')} more than {limit}"
    if len(odd) > len(shown):
        title += "; the slowest"
    return [title, *table(_numbers(shown), columns)]
