"""A report of 100,000 tensors: its JSON beside the standard library's, and its page in Chromium.

Usage: python benchmarks/html_page.py
"""

import json
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import recording
from playwright.sync_api import sync_playwright

from tensorsan._render.html import html_page
from tensorsan._report import Report, StoredTensor

TENSORS = 100_000
ROUNDS = 3
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def measure(recorder, what, action):
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - start)
    recorder.row("times", {"action": what, "seconds": f"{statistics.median(seconds):.2f}"})
    return result


def mixture_of_experts():
    draw = random.Random(0)
    for n in range(TENSORS):
        name = f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight"
        file, zeros, largest = f"model-{n // 600:05}.safetensors", draw.randrange(99), draw.lognormvariate(-1, 1)
        yield StoredTensor(file, name, "bfloat16", (7168, 2048), 7168 * 2048, zero=zeros, max_abs=largest)


def main():
    options = recording.argument_parser(__doc__).parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.cpu(), "playwright")
    report = Report(tensors=tuple(mixture_of_experts()))
    text = measure(recorder, "write the JSON", report.to_json)
    data = measure(recorder, "`json.loads`, which checks and builds nothing", lambda: json.loads(text))
    measure(recorder, "`json.dumps` of the same as plain dicts", lambda: json.dumps(data))
    measure(recorder, "read the JSON", lambda: Report.from_json(text))
    page = measure(recorder, "write the page", lambda: html_page(report))
    sizes = {"JSON": f"{len(text) / 1e6:.1f} MB", "page": f"{len(page) / 1e6:.1f} MB"}
    recorder.row("sizes", {"tensors": f"{TENSORS:,}"} | sizes)

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "page.html")
        path.write_text(page, encoding="utf-8")
        flags = [f"--{flag}" for flag in QUIET.split()]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        recorder.run["versions"]["Chromium"] = browser.version
        tab = browser.new_page()
        actions = {
            "open the page": lambda: tab.goto(path.as_uri()),
            "sort by magnitude": lambda: tab.click("th.magnitude"),
            "filter by two words": lambda: tab.fill("input", "layers.42. down"),
        }
        for what, action in actions.items():
            measure(recorder, f"{what}, until painted", lambda action=action: (action(), tab.evaluate(PAINTED)))


if __name__ == "__main__":
    main()
