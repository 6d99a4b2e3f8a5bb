"""Several adapters' curves in one chart, and what is left of a deleted adapter."""

import pytest
from playwright.sync_api import expect

from pissa_serve.clients import Client
from tests.actors.training.pool import batch
from tests.service.console.browser import MARKUP, follow, hint, sign_in
from tests.tiny_models import tiny_model


def test_curves_are_compared_and_a_deleted_adapters_checkpoints_stay_in_reach(page, server):
    client = Client(server.url, key := server.new_key().key)
    adapters = {name: client.create_adapter(tiny_model("llama"), rank=2, name=name) for name in ("fast", MARKUP)}
    for adapter, rate in zip(adapters.values(), (0.05, 0.001), strict=True):
        for _ in range(2):
            adapter.train_step(batch(0), learning_rate=rate).result()
    sign_in(page, f"{server.url}/#/adapters/{adapters['fast'].id}", key)
    follow(page, "Compare its curves")
    box, dots = page.get_by_label(f"Draw {MARKUP}"), page.get_by_role("img", name="Loss per token").locator("circle")
    box.check()
    expect(dots).to_have_count(4)
    expect(box).to_be_focused()
    adapters["fast"].train_step(batch(0), learning_rate=0.05).result()
    expect(dots).to_have_count(5)
    page.reload()
    expect(page.locator(".legend").first.locator("span")).to_have_text(list(adapters))
    for name, adapter in adapters.items():
        last = adapter.history()[-1]
        shown = [hint(page, chart, f"{name}, {last.step}:") for chart in ("Loss per token", "Gradient norm")]
        assert shown == pytest.approx([last.loss, last.grad_norm], rel=1e-3)
    expect(page.locator("main img")).to_have_count(0)
    box.uncheck()
    expect(dots).to_have_count(3)

    box.check()
    saved = adapters["fast"].save("kept").result()
    adapters["fast"].delete()
    expect(page.get_by_text(f"Not found, perhaps deleted: {saved.adapter}.")).to_be_visible()
    expect(dots).to_have_count(2)
    follow(page, "Checkpoints")
    follow(page, saved.adapter)
    expect(page.get_by_role("alert")).to_contain_text("There is no adapter")
    follow(page, "kept")
    with page.expect_download() as download:
        page.get_by_role("row", name="checkpoint.json").get_by_role("button").click()
    assert download.value.path().stat().st_size == saved.files["checkpoint.json"].size


def test_an_axis_has_a_name_and_labels_that_differ(page, server):
    page.goto(server.url)
    texts = """async (points) => {
        const { lineChart } = await import("./console/charts.js");
        const chart = lineChart("Title", new Map([["one", points]]), { across: "Step", up: "Loss" });
        return [...chart.querySelectorAll("text")].map((text) => text.textContent).join(" ");
    }"""
    for points, expected in (
        ([[1, 0.1], [3, 0.7]], "0.1 0.2 0.3 0.4 0.5 0.6 0.7 1 2 3"),
        ([[1, 2.3001], [2, 2.3002]], "2.3000 2.3005 1 2"),
        ([[1, 1.001e-5], [2, 1.029e-5]], "1.000e-5 1.005e-5 1.010e-5 1.015e-5 1.020e-5 1.025e-5 1.030e-5 1 2"),
        ([[1, -1], [20_000, 2.5]], "-1.0 -0.5 0.0 0.5 1.0 1.5 2.0 2.5 0 5,000 10,000 15,000 20,000"),
    ):
        assert page.evaluate(texts, points) == f"{expected} Step Loss"
