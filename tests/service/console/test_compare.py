"""The console's page that puts one prompt to a base and an adapter."""

from playwright.sync_api import expect

from tests.actors.training.pool import batch
from tests.ray_cluster import eventually
from tests.service.console.browser import MARKUP, follow, sign_in
from tests.service.openai.user import QUESTION, User


def test_both_answers_are_shown_and_stopping_cancels_them(page, server):
    user = User(server)
    sign_in(page, server.url, user.key)
    follow(page, "Compare")
    expect(page.get_by_text("No adapters to compare yet.")).to_be_visible()
    user.native.create_adapter("chat", rank=4, init="pissa", name=MARKUP).train_step(batch(0), learning_rate=0.02)
    page.reload()
    page.get_by_label("Prompt").fill(QUESTION[0]["content"])
    page.get_by_label("Most tokens").fill("12")
    page.get_by_role("button", name="Send").click()
    shown = []
    for title, model in (("Base", "chat"), ("Adapter", MARKUP)):
        side = page.get_by_role("region", name=title)
        expect(side).to_contain_text("Cut off at the limit, after 12 tokens.")
        expect(side.get_by_role("heading")).to_have_text(f"{title}: {model}")
        shown.append(side.locator(".answer").last.text_content())
        assert shown[-1] == user.chat(model=model, max_tokens=12).choices[0].message.content
    assert shown[0] != shown[1]

    page.get_by_label("Send as").select_option("Text to continue")
    page.get_by_label("Most tokens").fill("5000")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert").first).to_contain_text("This pool takes 4,096")
    page.get_by_label("Most tokens").fill("4000")
    endless = {"ignore_eos": True}
    page.route("**/v1/completions", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("region", name="Base").locator(".answer").last).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("region", name="Base")).to_contain_text("Stopped.")
    eventually(lambda: "cancelled" in user.requests("sample") and "queued" not in user.requests("sample"))
