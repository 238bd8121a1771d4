"""Every link, anchor and path of the repository in the docs leads somewhere."""

import re

from docs.pages import PAGES, ROOT, each_page


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in page.links:
        file, _, anchor = link.partition("#")
        target = page.path.parent / (file or page.name)
        if "://" not in link and not (target.exists() and (not anchor or anchor in PAGES[target.name].anchors)):
            broken.append(link)
    assert not broken


@each_page
def test_paths_in_the_repository_exist(page):
    paths = {path for span in page.spans for path in span.code.split()}
    in_the_root = [
        path for path in paths if re.fullmatch(r"(src|tests|docs|benchmarks|scripts|examples)/[\w/.]*", path)
    ]
    in_the_package = [path for path in paths if re.fullmatch(r"(_\w+|status)/[\w/.]*", path)]
    assert not [path for path in in_the_root if not (ROOT / path).exists()]
    assert not [path for path in in_the_package if not (ROOT / "src/tensorsan" / path).exists()]


def test_the_readme_or_the_benchmarks_list_every_page():
    listed = {*PAGES["README.md"].links, *(f"docs/{link}" for link in PAGES["benchmarks.md"].links)}
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= listed
