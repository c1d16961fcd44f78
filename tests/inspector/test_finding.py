"""Finding an order and seeing where work stands, in a browser, on every store and behind a proxy."""

import re

import pytest
from playwright.sync_api import expect

import perdure
from perdure.engine.queries import overviews
from perdure.engine.queries.text_search import Effort
from perdure.engine.store import counts, lookup
from perdure.web import create_app
from tests.inspector.proxy import PREFIX, behind_proxy
from tests.inspector.shop import CHART, SHOP, charge, fail
from tests.inspector.test_browser import HOSTILE, press
from tests.inspector.test_pages import follow, text
from tests.waiting import until, working

pytestmark = pytest.mark.xdist_group("browser")

INDEXED = {
    **CHART,
    "id": "order",
    "index": {"email": "context.email", "cents": "context.cents"},
    "correlation_keys": {"ref": "context.ref"},
}
ORDER = perdure.load(INDEXED, actors={"charge": charge})


def search(page, words):
    page.get_by_role("searchbox").fill(words)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def apply_filter(page):
    with page.expect_navigation():
        press(page, "Filter")


def stays_under_prefix(page):
    links = page.evaluate("[...document.querySelectorAll('[href], [src], [action]')].map(e => e.cloneNode().outerHTML)")
    return all(re.search(f'(href|src|action)="({PREFIX}/|#|data:)', each) for each in links)


def test_an_order_is_found(engines, clock, serve, page):
    engine = engines(ORDER, SHOP, clock=clock)
    for n in range(4):
        engine.start("order", f"ORD-2026-10123{n}", {"email": f"u{n}@example.com", "cents": 10**n, "ref": f"PSP-{n}"})
        clock.advance("1m")
    fail(engine, "ORD-2026-101231", "stray")
    engine.pause("ORD-2026-101232")

    def shows(*numbers):
        expect(page.locator("tbody th")).to_have_text([f"ORD-2026-10123{n}" for n in numbers])
        expect(page.locator("#total")).to_have_text(f"{len(numbers)} found")

    page.goto(f"{behind_proxy(serve, create_app(engine))}/")
    for words, number in (" 101 232 ", 2), ("U3@example.com", 3), ("psp-0", 0):
        search(page, words)
        shows(number)
    expect(page.locator("tbody .field")).to_have_text(["u0@example.com", "1"])
    search(page, "ord-2026")
    shows(1, 3, 2, 0)
    press(page, "In state for", "link")
    shows(0, 2, 3, 1)
    press(page, "cents", "link")
    shows(0, 1, 2, 3)
    press(page, "cents", "link")
    shows(3, 2, 1, 0)
    page.get_by_label("Field", exact=True).select_option("cents")
    page.get_by_label("Comparison").select_option("≥")
    page.get_by_label("Value").fill("10")
    apply_filter(page)
    shows(3, 2, 1)
    assert stays_under_prefix(page)
    page.get_by_label("With an incident").check()
    apply_filter(page)
    shows(1)
    page.get_by_label("With an incident").uncheck()
    page.get_by_label("Paused").check()
    page.get_by_label("In state for over").fill("7")
    apply_filter(page)
    expect(page.get_by_role("alert")).to_contain_text("7 needs a unit")
    page.get_by_label("In state for over").fill("1m")
    page.get_by_label("Version").select_option(ORDER.hash)
    apply_filter(page)
    shows(2)

    press(page, "Remove: Search ord-2026", "link")
    page.get_by_label("Paused").uncheck()
    page.get_by_label("In state for over").fill("")
    page.get_by_role("combobox", name="Chart").select_option("shop")
    apply_filter(page)
    expect(page.locator("tbody th")).to_have_text(["stray"])
    expect(page.locator("#dropped")).to_contain_text("does not have that version or the field cents")


def test_where_work_stands(engines, clock, serve, page):
    states = {**CHART["states"], "open": {"on": {"HOLD": "held", "PARK": "parked"}}, "parked": {"on": {"GO": "open"}}}
    first = perdure.load({**CHART, "version": "0", "states": states}, actors={"charge": charge})
    old = engines(first, clock=clock)
    for id, event in ("a", "HOLD"), ("b", "HOLD"), ("c", "PARK"):
        old.send(id, event, start="shop")
    clock.advance("30m")
    engine = engines(SHOP, clock=clock, limits={"charge": perdure.Limit(rate="1/day")}, retry=perdure.Retry(0))
    fail(engine, "d", "e")
    engine.schedule("nightly", "0 3 * * *", start="shop")
    site = behind_proxy(serve, create_app(engine))

    def row(table, name):
        return page.locator(f"#{table} tr", has=page.get_by_role("link", name=name, exact=True)).locator("td")

    page.goto(f"{site}/ui/charts/shop")
    expect(page.locator("#versions tbody th")).to_contain_text(["All versions", "Version 1", "Version 0"])
    expect(row("versions", "Version 0")).to_have_text([re.compile(r"-\d\d \d\d:\d\d UTC"), "3", "0", re.compile("30m")])
    expect(row("states", "held")).to_have_text(["2", "", re.compile("30m")])
    expect(row("states", "parked").first).to_have_text("1")
    expect(row("states", "paying")).to_have_text(["2", "1", re.compile(r"^\d+s")])
    expect(page.locator("g.taken")).to_have_text(["2", "2"])
    expect(page.locator("#moves li", has_text="PARK")).to_contain_text("open → parked 1")
    expect(page.locator("#serving")).to_have_text("No worker serves this chart")
    assert stays_under_prefix(page)
    for id in "abc":
        engine.cancel(id)
    clock.advance("1m")
    press(page, "Version 0", "link")
    expect(page.locator("#versions [aria-current]")).to_contain_text("Drained")
    engine.purge("1s")
    expect(page.get_by_text("No instance is on this version")).to_be_visible()

    press(page, "Workers none", "link")
    expect(page.locator("#no-worker")).to_be_visible()
    expect(page.locator("#queues tbody tr")).to_contain_text(["shop charge Limited 1 1m"])
    expect(page.locator("#limits tbody tr")).to_have_text(["charge 1/day 0 1"])
    with working(engine):
        until(engine.workers)
        page.reload()
        expect(page.locator("#workers tbody tr")).to_contain_text(["Alive shop"])
        assert page.locator("#no-worker").count() == 0 and stays_under_prefix(page)
    press(page, "Schedules", "link")
    expect(page.locator("tbody tr")).to_contain_text(["nightly Start shop 0 3 * * * UTC in 2h 2"])


def test_a_large_diagram_opens_legible_at_the_active_state_and_pans_and_zooms(tmp_path, serve, page):
    states = {f"s{n}": {"on": {"NEXT": f"s{(n + 1) % 44}"}} for n in range(44)}
    with perdure.Engine(
        tmp_path / "it.db", [perdure.load({"id": "long", "initial": "s0", "states": states})]
    ) as engine:
        engine.send_many(perdure.Message("a", "NEXT", start="long") for _ in range(30))
        site = behind_proxy(serve, create_app(engine))
        page.goto(f"{site}/ui/instances/a")
        frame, active = page.locator("#figure"), page.locator("g.state.active")

        def scale():
            return frame.locator("svg").evaluate("svg => svg.getScreenCTM().a")

        def top():
            return frame.evaluate("frame => frame.scrollTop")

        expect(active).to_be_in_viewport(ratio=0.99)
        opened = scale()
        assert 10 <= 11 * opened <= 11
        frame.press("+")
        assert scale() == pytest.approx(opened * 1.25, 0.01)
        expect(active).to_be_in_viewport(ratio=0.99)
        before = top()
        frame.press("ArrowUp")
        until(lambda: top() == pytest.approx(before - 40, abs=1))

        # An update leaves the view as the reader has set it.
        chosen = scale(), top()
        engine.send_many(("a", "NEXT") for _ in range(10))
        expect(active).to_contain_text("s40")
        assert (scale(), top()) == chosen
        press(page, "Fit")
        assert frame.evaluate("frame => frame.scrollHeight <= frame.clientHeight")
        press(page, "Reset")
        expect(active).to_be_in_viewport(ratio=0.99)

        # A chart's page opens where the instances are, and its states are links, which a drag must not follow.
        page.goto(f"{site}/ui/charts/long")
        state = page.locator("[data-state='long.s40']")
        frame.scroll_into_view_if_needed()
        expect(state).to_be_in_viewport(ratio=0.99)
        box, before = state.bounding_box(), top()
        x, y = box["x"] + 20, box["y"] + 20
        page.mouse.move(x, y), page.mouse.down(), page.mouse.move(x, y + 60, steps=2), page.mouse.up()
        assert top() == pytest.approx(before - 60, abs=1) and page.url.endswith("/charts/long")
        page.keyboard.down("Control"), page.mouse.wheel(0, -100), page.keyboard.up("Control")
        until(lambda: scale() == pytest.approx(opened * 1.25, 0.01))

        session = page.context.new_cdp_session(page)

        def touch(*steps):
            for number, points in enumerate([*steps, []]):
                kind = "touchEnd" if not points else "touchMove" if number else "touchStart"
                fingers = [{"x": x + dx, "y": y + dy, "id": id} for id, (dx, dy) in enumerate(points)]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

        touch([(-40, 0), (40, 0)], [(-60, 0), (60, 0)], [(-80, 0), (80, 0)])
        until(lambda: scale() == pytest.approx(opened * 2.5, 0.01))
        before = top()
        touch([(0, -100)], [(0, -50)], [(0, 0)])
        until(lambda: top() < before - 50)
        press(page, "Reset")
        state.click()
        expect(page.locator("tbody th")).to_have_text(["a"])


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_users_text_stays_text_on_the_overviews(engines, serve, page):
    name = HOSTILE.replace(".", "").replace("#", "")
    states = {name: {"on": {HOSTILE: "paying"}}, "paying": {"invoke": {"src": name}}}
    chart = {"id": name, "version": name, "index": {"note": "context.note"}, "initial": name, "states": states}
    engines(perdure.load(chart, actors={name: charge})).start(name, "old")
    newer = {
        **chart,
        "version": f"{name}2",
        "initial": "new",
        "states": {"new": states[name], "paying": states["paying"]},
    }
    engine = engines(perdure.load(newer, actors={name: charge}), limits={name: perdure.Limit(rate="1/day")})
    for id in HOSTILE, f"{HOSTILE}2":
        engine.send(id, HOSTILE, start=name, input={"note": HOSTILE})
    engine.send_later(HOSTILE, HOSTILE, after="1h", name=HOSTILE)
    page.set_viewport_size({"width": 360, "height": 700})

    def check(part, words):
        expect(page.locator(part)).to_contain_text(words)
        assert page.locator("img, body script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.goto(f"{serve(create_app(engine)).base_url}/ui/schedules")
    check("tbody", f"{HOSTILE} Send {HOSTILE} to {HOSTILE}")
    with working(engine):
        until(engine.workers)
        page.get_by_role("link", name="Workers").click()
        for part in "#workers", "#queues", "#limits":
            check(part, name)
    press(page, name, "link")
    for part, words in ("#versions", f"Version {name}2"), ("#states", f"{name} in version {name}"), ("#moves", HOSTILE):
        check(part, words)
    search(page, HOSTILE)
    expect(page.get_by_role("searchbox")).to_have_value(HOSTILE)
    page.get_by_label("Value").fill(HOSTILE)
    apply_filter(page)
    for part, words in (".chips", f"note is {HOSTILE}"), ("#named", HOSTILE), ("tbody .field >> nth=0", HOSTILE):
        check(part, words)


def test_a_list_says_what_it_left_out(engines, clock, serve, monkeypatch):
    monkeypatch.setattr(counts, "MAX_COUNT", 4)
    monkeypatch.setattr(lookup, "STRETCH", 10)
    monkeypatch.setattr(overviews, "QUICK_SEARCH", Effort(matches=5, seconds=0))
    engine = engines(ORDER, clock=clock)
    engine.start("order", "the-oldest", {"email": "ada@example.com", "cents": 1})
    clock.advance("1m")
    engine.send_many(perdure.Message(f"o-{n}", "NONE", start="order", input={"cents": n}) for n in range(60))
    client = serve(create_app(engine))
    quick = client.get("/ui/instances?search=oldest")
    assert "No instance matches so far" in text(quick) and "since 2030-01-01 00:01 UTC or longer" in text(quick)
    thorough = text(follow(client, quick, "Search every id"))
    assert "1 found" in thorough and "the-oldest" in thorough and "left out" not in thorough
    for whole in "THE-OLDEST", "ada@example.com":
        assert ">the-oldest<" in client.get("/ui/instances", params={"search": whole}).text
    assert "More than 5 instances match" in text(client.get("/ui/instances?search=o-"))
    for query, total in ("", "61 in all"), ("state=open&where=cents__gte=2", "58 found"):
        capped = client.get(f"/ui/instances?{query}")
        assert "51+" in text(capped) and total in text(follow(client, capped, "Count them all"))
    monkeypatch.setattr(counts, "MAX_COUNT", 59)
    assert "58 found" in text(client.get("/ui/instances?state=open&where=cents__gte=2"))
    oldest = client.get("/ui/instances?order_by=-cents")
    assert "o-0 order 1 open Active 0 " in text(follow(client, oldest, "Next page"))

    monkeypatch.setattr(overviews, "QUICK_PAGE_SECONDS", 0)
    monkeypatch.setattr(overviews, "LEAST_ROWS", 100)
    engine.send_many(perdure.Message(f"p-{n}", "HOLD", start="order", input={"cents": -1}) for n in range(60))
    quick = client.get("/ui/instances?state=held&where=cents__gte=0")
    assert "the list stopped early" in text(quick) and "0+ found" in text(quick)
    assert "0 found" in text(follow(client, quick, "Look through them all"))
