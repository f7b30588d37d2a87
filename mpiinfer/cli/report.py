"""`mpiinfer report`: one record again, or several compared; a pass or a fail; and their page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mpiinfer.cli.arguments import DEFAULT_PAGE
from mpiinfer.errors import FAILED, InputError
from mpiinfer.report.comparison import Run, render_comparison, what_was_asked_differently
from mpiinfer.report.layout import Remark, labelled, labelled_all
from mpiinfer.report.page import render_page
from mpiinfer.report.record import JobRecord
from mpiinfer.report.slowdown import check_slowdown, has_something_to_check
from mpiinfer.report.stored import read_run
from mpiinfer.report.text import render
from mpiinfer.results.files import ForeignFile, Signature, check_writable, write_whole
from mpiinfer.support.formatting import natural_order

_OUR_PAGE = Signature(rb"(?s).*<title>mpiinfer: ")


def report(
    names: Sequence[Path], baseline: Path | None, max_slowdown: float | None, page: Path | None
) -> tuple[str, int]:
    """The text, and the exit status. `max_slowdown` is in percent."""
    if page:
        check_writable(page, "--html")
        if page.suffix.lower() not in (".html", ".htm") and page.exists():
            raise InputError(
                f"{page}: the page would replace it; after --html name a file that ends in .html"
            )
    paths, runs = _read_runs(names, baseline)
    checks, has_passed = _check(paths, runs, baseline is not None, max_slowdown)
    lines = [render(runs[0].record) if len(runs) == 1 else render_comparison(runs)]
    lines += labelled_all(checks)
    if page:
        content = render_page(runs, checks)
        if page is DEFAULT_PAGE and (foreign := ForeignFile.at(page, _OUR_PAGE)):
            foreign.move_aside()
            lines += labelled("Note", foreign.note)
        write_whole(page, content)
        lines += labelled("Page", str(page))
    return "\n".join(lines).rstrip("\n") + "\n", 0 if has_passed else FAILED


def _read_runs(names: Sequence[Path], baseline: Path | None) -> tuple[list[Path], list[Run]]:
    """Each record's file and run. That of --baseline comes first."""
    named = [(at, path) for at, name in enumerate(names) for path in _records_in(name)]
    if baseline:
        old, *more = _records_in(baseline)
        if more:
            raise InputError(f"{baseline}: holds several records; give --baseline one")
        others = [(at, path) for at, path in named if path.resolve() != old.resolve()]
        named = [(-1, old), *(others or named[:1])]
    paths = [path for _, path in named]
    runs = list(map(read_run, paths))

    def precedence(index: int) -> tuple[object, ...]:
        """The baseline has the fewest ranks, is named first, and in a folder is the earliest."""
        (at, path), record = named[index], runs[index].record
        started = record.start_time
        age = (True, started.timestamp()) if started else (False, path.stat().st_mtime)
        return at >= 0, not record.inferences_per_second, len(record.ranks), at, age

    base = min(range(len(paths)), key=precedence)
    if baseline:
        _require_a_rate(paths[base], runs[base].record)
    uses = Counter(run.label for run in runs)
    return paths, [
        Run(run.label if uses[run.label] == 1 else str(path), run.record, index == base)
        for index, (run, path) in enumerate(zip(runs, paths, strict=True))
    ]


def _check(
    paths: list[Path], runs: list[Run], has_baseline: bool, max_slowdown: float | None
) -> tuple[list[Remark], bool]:
    if max_slowdown is None:
        return [], True
    old = runs[0] if has_baseline else None
    results = []
    for path, run in zip(paths, runs, strict=True):
        if run is old:
            continue
        _require_a_rate(path, run.record)
        if old and (unlike := what_was_asked_differently(run.record, old.record)):
            raise InputError(
                f"{path}: other work than the baseline {paths[0]} ({', '.join(unlike)}), so their "
                "rates prove nothing; time the same job again, or leave --max-slowdown out"
            )
        if run.record == old.record if old else not has_something_to_check(run.record):
            cause = "it is its own baseline" if old else "no two of its devices are of one kind"
            raise InputError(
                f"{path}: {cause}, so --max-slowdown has nothing to compare; "
                "give --baseline an earlier run's record"
            )
        results.append(check_slowdown(run, old, max_slowdown))
    results.sort(key=lambda result: not result.has_passed)  # failures last, where they are seen
    remarks = [remark for result in results for remark in result.remarks]
    if len(runs) > 1 and not old:
        remarks.insert(0, ("Unchecked", "the runs were not held to one another; give --baseline"))
    return remarks, all(result.has_passed for result in results)


def _require_a_rate(path: Path, record: JobRecord) -> None:
    if not record.inferences_per_second:
        raise InputError(f"{path}: its job computed nothing, so it has no rate; name another")


def _records_in(name: Path) -> list[Path]:
    if not name.is_dir():
        return [name]
    if paths := sorted(name.glob("*.timing.json"), key=lambda path: natural_order(path.name)):
        return paths
    raise InputError(f"{name}: no .timing.json file is in it; name the records themselves")
