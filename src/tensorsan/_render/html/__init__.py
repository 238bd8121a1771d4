"""A report as one self-contained web page. What draws it is loaded on first use."""

from tensorsan._imports import require
from tensorsan._render.text import plain_text
from tensorsan._report import Report, ReportError


def require_html_extra() -> None:
    for module in ("jinja2", "pygments"):
        require(module, "html", "the HTML report", ReportError)


def html_page(report: Report) -> str:
    require_html_extra()
    from tensorsan._render.html.page import render

    return render(report._redacted())


def notebook_html(report: Report) -> str:
    """The page in a frame, so that its styles and the notebook's leave each other alone."""
    from html import escape

    text = escape(plain_text(report._redacted()))
    try:
        page = escape(html_page(report))
    except ReportError as missing:
        return f"<pre>{text}\n\n({missing})</pre>"
    # The text shows only where a viewer drops the frame.
    return (
        "<style>iframe.tensorsan + pre { display: none !important }</style>"
        f'<iframe class="tensorsan" title="tensorsan report" style="width:100%;height:720px;border:0" srcdoc="{page}">'
        f"</iframe><pre>{text}</pre>"
    )
