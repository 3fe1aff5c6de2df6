"""Sanitise JupyterLab's HTML export, under `whymiss lab`.

nbconvert's own knows no paragraph or heading, and so prints their tags all through a lesson's
prose. This one also keeps the text's structure and colours, and still nothing that runs or loads.
"""

from turbohtml.clean import DEFAULT_ATTRIBUTES, DEFAULT_TAGS, Policy, Sanitizer

_TAGS = "div span pre p br hr h1 h2 h3 h4 h5 h6 details summary table thead tbody tr th td"
_STYLES = (
    "color background-color border-left border-left-color font-family font-size float margin "
    "margin-left margin-right max-height overflow padding text-align white-space word-break"
)
_SANITIZER = Sanitizer(
    Policy(
        tags=DEFAULT_TAGS.union(_TAGS.split()),
        attributes={**DEFAULT_ATTRIBUTES, "*": frozenset({"class", "id", "style"})},
        css_properties=frozenset(_STYLES.split()),
        remove_with_content=frozenset({"script", "style"}),
    )
)


def sanitize(markup: object) -> str:
    return _SANITIZER.sanitize(str(markup))
