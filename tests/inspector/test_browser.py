import re
import subprocess
import sys

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

import perdure
from perdure.web import create_app
from tests.inspector.shop import charge, fail

pytestmark = pytest.mark.xdist_group("browser")

HOSTILE = "</script></title>\"'><img src=x onerror=alert(1)>{{7+7}}&amp;/../?a=%2F#é"


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def active(page):
    return page.locator("g.state.active:not(.compound) text.name")


def test_from_a_chart_to_an_instance_that_moves(engine, site, page):
    for id in "a", "b", "c":
        engine.start("shop", id)
    page.goto(site)
    press(page, "shop", "link")
    expect(page.locator("g.badge")).to_contain_text(["3 · "])
    engine.send("c", "HOLD")
    expect(page.locator("g.badge")).to_contain_text(["2 · ", "1 · "])
    page.locator("g.state text.name", has_text="open").click()
    expect(page.locator("tbody th")).to_have_text(["b", "a"])
    page.get_by_role("searchbox").fill("a")
    page.keyboard.press("Enter")
    expect(page.locator("tbody th")).to_have_text(["a"])
    press(page, "a", "link")
    expect(active(page)).to_have_text("open")
    expect(page.locator("#waiting")).to_contain_text("1h (shop.open)")
    countdown = page.locator("#waiting time[data-clock]")
    expect(countdown).to_contain_text("in 59m")
    expect(countdown).not_to_have_text(countdown.inner_text())
    page.get_by_role("link", name="Pause").focus()
    engine.send("a", "HOLD")
    expect(active(page)).to_have_text("review")
    expect(page.get_by_role("link", name="Pause")).to_be_focused()


def test_sending_time_travel_and_rollback_from_the_keyboard(engine, site, page):
    def enter(name):
        expect(page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name))).to_be_visible()
        for _ in range(60):
            page.keyboard.press("Tab")
            if name in page.evaluate(
                "document.activeElement.matches('a, button') && document.activeElement.innerText || ''"
            ):
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}")

    engine.start("shop", "a", {"note": 1})
    page.goto(f"{site}/ui/instances/a")
    enter("NOTE")
    page.get_by_label("Payload").fill('{"note": tru}')
    page.get_by_label("Your name").fill("Ada")
    enter("Send event")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(page.get_by_label("Payload")).to_have_value('{"note": tru}')
    page.get_by_label("Payload").fill('{"note": true}')
    enter("Send event")
    expect(page.locator(".notice")).to_have_text("The event was applied.")
    engine.send("a", "HOLD")
    expect(active(page)).to_have_text("review")
    page.locator("#step-2 > a").press("Enter")
    expect(page.locator(".differences > *")).to_have_text(["note", "1 → true"])
    expect(active(page)).to_have_text("open")
    expect(page.locator("#step-2 > a")).to_be_focused()
    page.get_by_role("link", name="Roll back to here").press("Enter")
    expect(page.locator("h1")).to_have_text("Roll a back to step 2?")
    assert engine.get("a").state == "held.review"
    enter("Roll back")
    expect(page.locator(".notice")).to_have_text("Rolled back.")
    assert (engine.get("a").state, engine.get("a").version) == ("open", 4)


def test_an_operators_remedies(engine, site, page):
    engine.send_later("nobody", "PAY", after=0)
    fail(engine, "a", "b")
    page.goto(f"{site}/ui/incidents")
    expect(page.locator(".incident header .tag")).to_have_text("2 instances")
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator("pre")).to_contain_text("raise ConnectionError")
    page.locator("li", has=page.get_by_role("link", name="a", exact=True)).get_by_text("Retry…").click()
    page.get_by_label("Your name").fill("Ada")
    press(page, "Retry")
    expect(page.locator(".incident header .tag")).to_have_text("1 instance")
    assert engine.get("a").incident is None
    press(page, "Skip…", "link")
    page.get_by_label("The output").fill('"by hand"')
    press(page, "Skip")
    expect(page.locator(".notice")).to_have_text("Skipped.")
    page.goto(f"{site}/ui/instances/a")
    press(page, "Pause…", "link")
    press(page, "Pause")
    expect(page.locator("h1")).to_contain_text("Paused")
    press(page, "Resume…", "link")
    press(page, "Resume")
    expect(page.locator("h1")).to_contain_text("Active")
    press(page, "Cancel…", "link")
    assert engine.get("a").status == "active"
    press(page, "Cancel instance")
    expect(page.locator("h1")).to_contain_text("Cancelled")
    engine.work(until_idle=True)
    assert engine.get("b").output == "by hand"
    page.goto(f"{site}/ui/dead-letters")
    press(page, "Discard…", "link")
    assert len(engine.dead_letters()) == 1
    press(page, "Discard")
    expect(page.get_by_text("No dead letters")).to_be_visible()


def test_hostile_text_stays_text_and_fits_a_narrow_dark_window(tmp_path, serve, page):
    name = HOSTILE.replace(".", "").replace("#", "")
    states = {name: {"on": {HOSTILE: "paying"}}, "paying": {"invoke": {"src": "charge"}}}
    chart = perdure.load({"id": name, "version": name, "initial": name, "states": states}, actors={"charge": charge})
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")

    def check(text):
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    with perdure.Engine(f"sqlite:///{tmp_path}/h.db", [chart], retry=perdure.Retry(max_retries=0)) as engine:
        site = serve(create_app(engine)).base_url
        for id in HOSTILE, "..", "w" * 255:
            engine.start(name, id, {"note": HOSTILE, HOSTILE: 1})
        page.goto(str(site))
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"
        press(page, name, "link")
        check(f"Version {name}")
        page.locator("svg a").first.click()
        check(HOSTILE)
        press(page, "..", "link")
        expect(page.locator("h1 bdi")).to_have_text("..")
        page.go_back()
        press(page, HOSTILE, "link")
        press(page, HOSTILE, "link")
        expect(page.get_by_label("Type")).to_have_value(HOSTILE)
        page.get_by_label("Your name").fill(HOSTILE)
        press(page, "Send event")
        expect(active(page)).to_have_text("paying")
        engine.send_later(f"{HOSTILE}!", HOSTILE, after=0)
        engine.work(until_idle=True)
        check(f"ConnectionError {HOSTILE}")
        page.locator("#step-1 > a").click()
        check("not set")
        for path in "incidents", "dead-letters", f"dead-letters/{engine.dead_letters()[0].id}":
            page.goto(f"{site}/ui/{path}")
            check(HOSTILE)


def test_login_under_a_prefix_and_a_form_of_another_origin(engine, serve, page):
    engine.start("shop", "eu/7")
    outer, other = FastAPI(), FastAPI()
    outer.mount("/my flows", create_app(engine, token="secret"))
    address = f"{serve(outer).base_url}/my%20flows/ui/instances/eu%2F7"
    form = f'<form method="post" action="{address}/confirm/cancel"><button>Win</button></form>'
    other.get("/")(lambda: HTMLResponse(form))
    page.goto(f"{address}?step=1")
    page.get_by_label("Token").fill("wrong")
    press(page, "Log in")
    expect(page.get_by_role("alert")).to_be_visible()
    page.get_by_label("Token").fill("secret")
    press(page, "Log in")
    expect(page).to_have_url(f"{address}?step=1")
    links = page.evaluate(
        "[...document.querySelectorAll('[href], [src], [action]')].map(e => e.outerHTML.split('>')[0])"
    )
    assert [each for each in links if not re.search(r'="(/my%20flows/|#|data:)', each)] == []
    assert page.evaluate("document.cookie") == ""

    # Another port is the same site, so the browser does send the cookie.
    page.goto(str(serve(other).base_url))
    with page.expect_response(f"{address}/confirm/cancel") as posted:
        press(page, "Win")
    assert posted.value.status == 403 and "cookie" in posted.value.request.all_headers()
    assert engine.get("eu/7").status == "active"

    page.wait_for_url(f"{address}/confirm/cancel")
    page.goto(address)
    press(page, "Pause…", "link")
    page.get_by_label("Your name").fill("Ada")
    press(page, "Pause")
    expect(page.locator("h1")).to_contain_text("Paused")
    press(page, "Log out")
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(address)
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_demo_serves_orders_that_move(page):
    with subprocess.Popen([sys.executable, "-m", "perdure", "demo", "--serve"], stdout=subprocess.PIPE) as demo:
        try:
            page.goto(demo.stdout.readline().decode().split()[-1])
            totals = page.locator(".totals")
            expect(totals).not_to_have_text(totals.text_content())
            expect(page.locator("#sections")).to_contain_text("Incidents 2")
            expect(page.locator("#sections")).to_contain_text("Dead letters 1")
        finally:
            demo.terminate()
    assert demo.returncode == 0
    expect(page.get_by_text("Not updating")).to_be_visible()
