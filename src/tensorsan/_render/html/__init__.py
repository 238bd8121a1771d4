"""A report as one self-contained web page."""

from importlib.util import find_spec

from tensorsan._report import Report, ReportError


def require_jinja() -> None:
    if find_spec("jinja2") is None:
        raise ReportError("the HTML report needs Jinja2: pip install 'tensorsan[html]'")


def html_page(report: Report) -> str:
    require_jinja()
    from tensorsan._render.html.page import render

    return render(report)
