"""`mpiinfer report`: one record again, or several compared; and their page."""

from collections import Counter
from pathlib import Path

from mpiinfer.data.locate import natural_order
from mpiinfer.data.outputs import check_writable, write_whole
from mpiinfer.errors import InputError
from mpiinfer.job.options import Reporting
from mpiinfer.report.comparison import Run, render_comparison
from mpiinfer.report.layout import field
from mpiinfer.report.page import render_page
from mpiinfer.report.stored import read_record
from mpiinfer.report.text import render


def report(options: Reporting) -> str:
    paths = [path for name in options.records for path in _records_in(name)]
    if page := options.page:
        check_writable(page, "--html")
        if page.suffix.lower() not in (".html", ".htm") and page.exists():
            raise InputError(
                f"{page}: the page would replace it; after --html name a file that ends in .html"
            )
    records = list(map(read_record, paths))
    names = [str(each.get("label") or _stem(p)) for p, each in zip(paths, records, strict=True)]
    uses = Counter(names)
    labels = [name if uses[name] == 1 else str(p) for name, p in zip(names, paths, strict=True)]
    runs = list(map(Run, labels, records))
    text = render(records[0]) if len(runs) == 1 else render_comparison(runs)
    if not page:
        return text
    write_whole(page, render_page(runs))
    return "\n".join([text, *field("Page", str(page)), ""])


def _records_in(name: Path) -> list[Path]:
    if not name.is_dir():
        return [name]
    if paths := sorted(name.glob("*.timing.json"), key=lambda path: natural_order(path.name)):
        return paths
    raise InputError(f"{name}: no .timing.json file is in it; name the records themselves")


def _stem(path: Path) -> str:
    return path.name.removesuffix(".json").removesuffix(".timing") or path.name
