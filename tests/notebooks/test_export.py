"""What `whymiss lab` lets into a sanitised export."""

import pytest

from whymiss.cli.lab_export import sanitize


@pytest.mark.parametrize(
    "markup",
    [
        '<h2 id="Fix-it">Fix it</h2><p>A <code>&lt;p&gt;</code> in a prompt stays text.</p>',
        "<details><summary>An answer</summary><pre>x = 1</pre></details>",
        "<table><thead><tr><th>State</th></tr></thead><tbody><tr><td>cold</td></tr></tbody></table>",
    ],
)
def test_prose_keeps_its_structure(markup):
    assert sanitize(markup) == markup


@pytest.mark.parametrize(
    ("markup", "left"),
    [
        ("<script>window.ran = 1</script><style>p { color: red; }</style>", ""),
        ('<p onclick="window.ran = 1">x</p>', "<p>x</p>"),
        ('<a href="javascript:window.ran = 1">x</a>', "<a>x</a>"),
        ('<img src="x.png">', '&lt;img src="x.png"&gt;'),
        (
            '<p style="color: red; position: fixed; background: url(x.png)">x</p>',
            '<p style="color: red">x</p>',
        ),
    ],
)
def test_nothing_is_left_that_runs_or_loads(markup, left):
    assert sanitize(markup) == left
