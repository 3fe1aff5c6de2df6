"""Each sample shows at most half of the text that it once did, and the rest unfolds."""

import pytest

from tests import brevity

pytestmark = pytest.mark.browser

PICTURES = ".wm-tree, .wm-explorer, .wm-split, select, h1 { display: none !important; }"
UNFOLD = "shown => shown.querySelectorAll('details').forEach(fold => { fold.open = true; })"


@pytest.mark.slow
def test_cells_and_reports_show_half_and_lose_nothing(lab, page, tmp_path):
    results = {name: brevity.result(name) for name in brevity.ONCE}

    def check(name, shown, once):
        assert 50 < len(brevity.squeezed(shown.inner_text())) <= once / 2, name
        shown.evaluate(UNFOLD)
        assert brevity.missing(results[name], shown.inner_text()) == []

    notebook = lab.new(page, "import whymiss as wm", *map(brevity.code, results))
    notebook.run_all()
    page.add_style_tag(content=PICTURES)
    for index, name in enumerate(results, 1):
        notebook.output(index).locator(".wm-headline:visible").wait_for()
        check(name, notebook.output(index), brevity.ONCE[name].cell)

    for name, result in results.items():
        page.goto(result.to_html(tmp_path / "report.html").as_uri())
        page.add_style_tag(content=PICTURES)
        check(name, page.locator("body"), brevity.ONCE[name].report)
