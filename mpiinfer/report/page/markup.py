"""Elements whose text and attributes stay text: ElementTree escapes both."""

from xml.etree.ElementTree import Element

from mpiinfer.report.layout import printable


def element(tag: str, *content: Element | str, **attributes: str | float) -> Element:
    """`content` is text or elements, and not both. An attribute's `_` is written as `-`."""
    made = Element(tag)
    for name, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.6g}"
        made.set(name.rstrip("_").replace("_", "-"), text)
    made.text = "\n".join(printable(line) for line in content if isinstance(line, str))
    made.extend(child for child in content if not isinstance(child, str))
    return made
