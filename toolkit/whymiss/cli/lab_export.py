"""The sanitiser of JupyterLab's HTML export, under `whymiss lab`.

nbconvert's own knows no paragraph or heading, and so prints their tags all through a lesson's
prose. This one also keeps text's structure and colour, and still nothing that runs or loads.
"""

from turbohtml.clean import DEFAULT_ATTRIBUTES, DEFAULT_TAGS, Policy, Sanitizer

_STRUCTURE = (
    "div span pre p br hr h1 h2 h3 h4 h5 h6 details summary table thead tbody tr th td"
).split()
_SANITIZER = Sanitizer(
    Policy(
        tags=DEFAULT_TAGS.union(_STRUCTURE),
        attributes={**DEFAULT_ATTRIBUTES, "*": frozenset({"class", "id", "style"})},
        css_properties=frozenset({"color", "background-color"}),
        remove_with_content=frozenset({"script", "style"}),
    )
)


def sanitize(markup: object) -> str:
    return _SANITIZER.sanitize(str(markup))
