"""The manual is true: its snippets and its notebook run, its links lead somewhere, and its reference is current.

A page's ```python snippets run in order, in an empty folder, with the names of the `demo` fixture. One that needs a
real data set, a download or a toolkit has a comment on the line above it: `<!-- not run: needs COCO -->`.
"""

import copy
import re
import runpy

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import gpueval
from gpueval import catalog
from gpueval.demo.drawings import SHAPES, draw, write_data_set
from gpueval.demo.network import CHECKPOINT
from tests.processes import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^(<!-- not run: .+ -->\n+)?```python\n((?s:.*?))^```$", re.MULTILINE)


class Detector(torch.nn.Module):
    """The demo's network behind torchvision's interface, which the snippets assume."""

    def __init__(self):
        super().__init__()
        self.network = gpueval.load_model("gpueval.demo.network:TinySSD", CHECKPOINT)
        self.register_buffer("means", torch.tensor([123.0, 117, 104]).view(3, 1, 1))

    def forward(self, images):
        stack = torch.cat([interpolate(image[None], self.network.size, mode="bilinear") for image in images])
        loc, logits, priors = self.network(stack * 255 - self.means)
        found = []
        for image, rows in zip(images, gpueval.ops.ssd_detect(loc, logits.softmax(2), priors), strict=True):
            kept, scale = rows[..., 0] > 0, image.new_tensor(image.shape[:0:-1] * 2)
            found.append(
                {"boxes": rows[kept][:, 1:] * scale, "scores": rows[kept][:, 0], "labels": kept.nonzero()[:, 0]}
            )
        return found


def as_batch(drawings):
    images = [torch.from_numpy(image).permute(2, 0, 1) / 255 for image, _ in drawings]
    targets = [
        {"image_id": number, "boxes": [shape.box for shape in shapes], "labels": [shape.label + 1 for shape in shapes]}
        for number, (_, shapes) in enumerate(drawings)
    ]
    return images, targets


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """`root` has the demo's drawings in VOC's layout, `loader` gives more of them, and `new` is worse than `old`."""
    root, model, random = tmp_path_factory.mktemp("drawings"), Detector().eval(), np.random.default_rng(1)
    write_data_set(root, frames=24)
    worse = copy.deepcopy(model)
    worse.means += 60
    old, new = (gpueval.evaluate(own, "voc07", root=root, categories=SHAPES) for own in (model, worse))
    names = {"model": model, "root": root, "loader": [as_batch([draw(random) for _ in range(8)])]}
    return names | {"result": old, "old": old, "new": new, "gpueval": gpueval, "torch": torch}


def run_snippets(page, names):
    text = page.read_text(encoding="utf-8")
    for found in SNIPPET.finditer(text):
        above = "\n" * text.count("\n", 0, found.start(2))  # so that a traceback shows the page's own line
        code = compile(above + found[2], str(page), "exec")
        if not found[1]:
            exec(code, names)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    own = [
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    ]
    return {f"{name}-{own[:place].count(name)}" if name in own[:place] else name for place, name in enumerate(own)}


def broken_links(page):
    for link in re.findall(r'(?:\]\(|src="|href=")(?!\w+:)([^)"\s]+)', re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalog, "_BENCHMARKS", dict(catalog._BENCHMARKS))  # snippets register their own
    run_snippets(page, demo | {"model": copy.deepcopy(demo["model"])})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert not list(broken_links(page))


def test_a_faulty_page_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    links = "# A `title`\n[a](#a-title) [b](#other) [c](page.md#a-title) [d](gone.md) [e](https://example.org)\n"
    page.write_text(links + "<!-- not run: needs data -->\n```python\nunknown\n```\n```python\n1 / 0\n```\n")
    assert list(broken_links(page)) == ["#other", "gone.md"]
    with pytest.raises(ZeroDivisionError):
        run_snippets(page, {})


def test_the_api_reference_is_what_the_docstrings_give():
    written = (CHECKOUT / "docs" / "api.md").read_text(encoding="utf-8")
    assert written == runpy.run_path(str(CHECKOUT / "docs" / "make_api.py"))["page"](), "Run python docs/make_api.py"


def test_the_example_notebook_runs_and_shows_its_results():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(CHECKOUT / "examples" / "walkthrough.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=CHECKOUT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = str([output.get("data") or output.get("text") for output in outputs])
    which_images = ("<th>fn</th>", "<th>error</th>", "image/png", "This is a subset")
    threshold = ("<th>f1</th>", 'alt="Reliability"')
    regressions = ("old is better than new", "Against old, new loses", "<figure", "| old | **")
    for part in ("mAP</th>", *which_images, *threshold, *regressions):
        assert part in shown, part
