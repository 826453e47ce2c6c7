"""Every figure in headless Chromium, with the network off."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
from playwright.sync_api import sync_playwright

import entoscope as es

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")

AWKWARD = ["<b>", "&amp;", "$x$", "</script>", "%{z}", "<!--", "東京😊"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    context, faults = browser.new_context(offline=True, viewport={"width": 1300, "height": 1000}), []

    def show(figure):
        if not isinstance(figure, str):
            es.save_html(figure, tmp_path / "result.html")
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))
        page.goto((tmp_path / "result.html").as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield show
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def cache():
    """At position i, the best token is the ith awkward one."""
    size = len(AWKWARD)
    stream = xr.DataArray(np.stack([np.eye(size), 5 * np.eye(size)]), dims=("layer", "position", "neuron"))
    pattern = xr.DataArray(np.tri(size) / np.arange(1, size + 1)[:, None], dims=("position", "key_position"))
    sites = {"resid.post": stream, "attn.pattern": pattern.expand_dims(["layer", "head"])}
    return es.cache_from_arrays(sites, unembedding=np.eye(size), labels=AWKWARD, tokens=list(range(size)))


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def hover(page, selector):
    box = page.locator(selector).first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 - 1, box["y"] + box["height"] / 2)
    page.wait_for_timeout(200)  # plotly looks at the mouse only every so often
    return page.wait_for_selector(".hoverlayer .hovertext, .hoverlayer .legend").text_content()


def test_the_grid_shows_tokens_as_typed_and_the_top_k_on_hover(show, cache):
    page = show(es.plot_lens(es.logit_lens(es.activations(cache, "resid.post"), cache, top_k=7)))
    assert texts(page, ".heatmap-label text") == AWKWARD * 2
    assert texts(page, ".xtick text") == [f"{i} {token}" for i, token in enumerate(AWKWARD)]
    shown = hover(page, ".heatmap-label")
    assert all(token in shown for token in AWKWARD) and "0.312" in shown


@pytest.mark.slow
def test_a_runs_page_has_a_grid_for_each_rank(show, cache, tmp_path):
    config = es.LensConfig(
        method="logit_lens", top_k=3, source=es.ModelLocatorConfig("resid.post", ["layer", "position"])
    )
    es.Lens(cache).apply(es.LensInput(config, list(range(7))), tmp_path)
    page = show("already written")
    assert page.locator(".hm image").count() == 3 and texts(page, ".heatmap-label text")[:7] == AWKWARD
    assert all(token in hover(page, ".js-plotly-plot:nth-of-type(2) .heatmap-label") for token in AWKWARD[:3])


@pytest.mark.slow
def test_trajectories(show, cache):
    result = es.logit_lens(es.activations(cache, "resid.post", position=0), cache, targets=AWKWARD)
    page = show([es.plot_trajectory(result), es.plot_trajectory(result, value="rank")])
    assert texts(page, ".legendtext") == AWKWARD * 2 and "&amp;" in hover(page, ".point")


@pytest.mark.slow
def test_attention_and_masks(show, cache):
    mask = es.causal_mask(es.tokenize(es.train_bpe("a", 300), ["<b>", "$"])).sel(prompt=1)
    page = show([es.plot_attention(es.activations(cache, "attn.pattern")), es.plot_attention(mask)])
    assert sorted(texts(page, ".ytick text")[:7]) == [f"{i} {token}" for i, token in enumerate(AWKWARD)]
    assert "<b>" in hover(page, ".heatmap-label") and page.locator(".hm image").count() == 2


@pytest.mark.slow
def test_attribution_and_evaluation(show):
    parts = xr.Dataset(
        {"total": 2.0, "mlp": ("layer", [1.0]), "attention": (("layer", "head"), [[1.5, -0.5]])},
        {"target": "<b>", "versus": "$x$"},
    )
    scores = xr.Dataset({"kl": (("lens", "state"), [[3.0, 1.0]])}, {"lens": ["<b>"]})
    page = show([es.plot_attribution(parts), es.plot_evaluation(scores), es.plot_attribution(parts, value="mlp")])
    assert "<b> − $x$" in texts(page, ".gtitle")[0] and texts(page, ".legendtext") == ["<b>"]
    assert "1.5" in hover(page, ".heatmap-label") and "3" in hover(page, ".point")


@pytest.mark.slow
def test_effects(show):
    coords = {"input_str_token": ("position", AWKWARD), "position": range(7), "target": "<b>", "<i>": "$x$"}
    effect = xr.DataArray(np.arange(1.0, 15).reshape(2, 7), coords, ("layer", "position"), name="<b>")
    page = show([es.plot_effects(effect), es.plot_effects(effect[0])])
    assert texts(page, ".xtick text") == [f"{i} {token}" for i, token in enumerate(AWKWARD)] * 2
    assert texts(page, ".gtitle") == ["<b>: <b>"] * 2 and texts(page, ".gtitle-subtitle") == ["<i> $x$"] * 2
    assert "layer 0, position 0 <b>1" in hover(page, ".heatmap-label") and "0 <b>1" in hover(page, ".point")


@pytest.mark.slow
def test_tokens(show):
    tokenizer = es.train_bpe("a", 300, special_tokens=AWKWARD[:6])
    page = show(es.plot_tokens({"<i>": tokenizer}, "".join(AWKWARD[:6]) + " "))
    assert texts(page, ".bartext") == [*AWKWARD[:6], "␣"] and texts(page, ".annotation-text") == ["<i>: 7 tokens"]
    assert "<b>id 0, characters 0 to 3" in hover(page, ".point path")


@pytest.mark.slow
def test_text_stays_text_and_wraps_within_its_boxes(show):
    tokens = [*AWKWARD, " <img src=x>", "  a"] * 8
    coords = {"position": range(len(tokens)), "input_str_token": ("position", tokens)}
    page = show(es.plot_text(xr.DataArray(range(len(tokens)), coords, "position"), line_length=60))
    assert texts(page, ".textpoint text") == tokens and "<b>position 0" in hover(page, ".textpoint")
    measure = "all => all.map(each => each.getBoundingClientRect()).map(r => [r.left, r.right, r.y + r.height / 2])"
    words, boxes, (frame,) = (
        np.array(page.locator(selector).evaluate_all(measure))
        for selector in (".textpoint text", ".bars .point path", ".nsewdrag")
    )
    assert len(set(boxes[:, 2].round())) >= 8 and frame[0] <= boxes[:, 0].min() and boxes[:, 1].max() <= frame[1]
    is_latin = [token.isascii() for token in tokens]  # the rest depend on the fonts at hand
    np.testing.assert_allclose(words[is_latin], boxes[is_latin], atol=2.5)


@pytest.mark.slow
def test_a_large_grid_gets_its_labels_on_zooming_in(show):
    states = xr.DataArray(np.random.default_rng(0).normal(size=(48, 1024, 7)), dims=("layer", "position", "neuron"))
    cache = es.cache_from_arrays({"resid.post": states}, unembedding=np.eye(7), labels=AWKWARD, tokens=[3] * 1024)
    result = es.logit_lens(es.activations(cache, "resid.post", prompt=0), cache)
    page = show(es.plot_lens(result))
    assert not texts(page, ".textpoint text") and len(texts(page, ".xtick text")) < 100
    zoom = "ranges => Plotly.relayout(document.querySelector('.js-plotly-plot'), ranges).then(() => null)"
    page.evaluate(zoom, {"xaxis.range": [499.6, 509.4], "yaxis.range": [9.6, 19.4]})
    page.wait_for_selector(".textpoint")
    assert texts(page, ".textpoint text") == result.str_token[10:20, 500:510, 0].values.ravel().tolist()
    assert "layer 10, position 500" in hover(page, ".textpoint")
    page.evaluate(zoom, {"xaxis.autorange": True, "yaxis.autorange": True})
    page.wait_for_selector(".textpoint", state="detached")


@pytest.mark.slow
def test_a_page_has_no_button_that_shares_and_still_saves_a_picture(show, cache):
    page = show(es.plot_attention(es.activations(cache, "attn.pattern")))
    buttons = [button.get_attribute("data-title") for button in page.locator(".modebar-btn").all()]
    assert "Zoom" in buttons and not re.search("share|cloud|studio", " ".join(buttons), re.IGNORECASE)
    assert not page.locator("a[href]").count()
    with page.expect_download() as download:
        page.locator(".modebar-btn[data-title*='png' i]").dispatch_event("click")
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_a_page_makes_no_request_even_if_its_figure_asks(browser, cache, tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, path = f"http://127.0.0.1:{server.server_port}", tmp_path / "a.html"
        figure = es.plot_attention(es.activations(cache, "attn.pattern"))
        es.save_html(figure.add_layout_image(source=f"{url}/image", sizex=1, sizey=1), path)
        text, seen = path.read_text(encoding="utf-8"), []
        for version in (text, text.replace("Content-Security-Policy", "none")):  # the second shows that we would see
            path.write_text(version, encoding="utf-8")
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => null, () => null)", f"{url}/fetch")
            seen.append(set(requests))
        server.shutdown()
    assert seen == [set(), {"/image", "/fetch"}]
