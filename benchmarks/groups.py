"""What is compared with what, and the targets. Each group gives rows of the report."""

from contextlib import contextmanager

from benchmarks.harness import XSTATE, Job
from benchmarks.memory import random_traces
from benchmarks.report import Row

RATE = "events/s"
POSTGRES = "PostgreSQL"
PEERS = {
    "xstate5": "XState 5",
    "xstate6": "XState 6",
    "transitions": "transitions",
    "xstate_statemachine": "xstate-statemachine",
}


def _fastest(results, *peers):
    """With one of them absent, the fastest is not known."""
    absent = [peer for peer in peers if results[peer].absence]
    peer = absent[0] if absent else max(peers, key=lambda peer: results[peer]["rate"])
    return PEERS[peer], results[peer]["rate"]


def _on_node(bench, **arguments):
    arguments["seconds"] = bench.size(1.0, 0.5)
    return {f"xstate{n}": Job(XSTATE, {"version": n, **arguments}, peer=f"xstate{n}") for n in (5, 6)}


def _floor(bench, store, batch, finishes=False):
    instances = bench.size(200, 20) if batch == 1 else bench.size(2000, 100)
    return Job("peers.floors.floor", {"instances": instances, "batch": batch, "finishes": finishes}, store)


def _queue(jobs, batch):
    return Job("peers.queue.empty_jobs", {"jobs": jobs, "batch": batch}, POSTGRES, "pgqueuer")


def _dbos(workload, is_slow=False, **arguments):
    return Job(f"peers.dbos_orders.{workload}", arguments, POSTGRES, "dbos", is_slow)


def memory(bench):
    """transitions in memory, beside XState on Node and the Python libraries"""
    seconds, libraries = bench.size(0.3, 0.03), ("transitions", "xstate_statemachine")
    for chart, over_node, over_python in (("flat", 5, 3), ("nested", 8, 8)):
        arguments = {"chart": chart, "seconds": seconds}
        jobs = {chart: Job("memory.tick", arguments)}
        targets = {chart: (over_node, over_python)}
        if chart == "flat":
            jobs["flat with Python functions"] = Job("memory.tick", {**arguments, "chart": "functions"})
            jobs["flat as a typed chart"] = Job("memory.tick", {**arguments, "chart": "typed"})
            targets |= {"flat with Python functions": (5, None), "flat as a typed chart": (1, 1)}
        peers = {name: Job(f"peers.libraries.{name}", arguments, peer=name) for name in libraries}
        results = bench.compare(**jobs, **peers, **_on_node(bench, chart=chart))
        for name in jobs:
            for rivals, least in zip((("xstate5", "xstate6"), libraries), targets[name], strict=True):
                yield Row(f"In memory, {name}", results[name]["rate"], RATE, *_fastest(results, *rivals), least)
    traces = [
        {
            "chart": trace.chart,
            "events": [step.do["send"] for step in trace.steps[1:]],
            "actions": [action for step in trace.steps[1:] for action in step.actions],
            "expected": trace.steps[-1].expected,
        }
        for trace in random_traces()
    ]
    ours = Job("memory.replay", {"seconds": seconds})
    results = bench.compare(ours=ours, **_on_node(bench, chart="random", traces=traces))
    name = f"In memory, {len(traces)} random charts with history and guards"
    yield Row(name, results["ours"]["rate"], RATE, *_fastest(results, "xstate5", "xstate6"), 5)


def _beside_others(bench, store, name, size, batch, dbos, shares, **more):
    """One way to send, and the `more` like it, beside the floors, DBOS, a job queue, and itself with features."""
    ours = {name: Job("durable.orders", {**size, "batch": batch}, store), **more}
    others = {
        "floor": _floor(bench, store, batch or 1),
        "floor that marks its outbox": _floor(bench, store, batch or 1, finishes=True),
        "features": Job("durable.orders", {**size, "batch": batch, "has_features": True}, store),
    }
    if store == POSTGRES:
        others |= {"DBOS": dbos, "PgQueuer's empty jobs": _queue(5 * size["instances"], batch or 1)}
    rates = {key: result["rate"] for key, result in bench.compare(**ours, **others).items()}
    for label in ours:
        targets = {"floor": shares[0], "DBOS": shares[1]}
        targets |= {"floor that marks its outbox": None, "PgQueuer's empty jobs": 1} if label == name else {}
        for other in filter(rates.__contains__, targets):
            yield Row(f"{store}, {label}", rates[label], RATE, other, rates[other], targets[other])
    label = f"{store}, {name}, with an index, a tenant and encryption"
    yield Row(label, rates["features"], RATE, "without", rates[name], 1 / 2)


def single(bench):
    """one sender that awaits each send"""
    size, dbos = {"instances": bench.size(120, 20)}, _dbos("orders", instances=bench.size(12, 3), concurrency=1)
    for store in bench.stores:
        apart = {"one sender, worker in another process": Job("durable.orders", {**size, "processes": 1}, store)}
        yield from _beside_others(bench, store, "one sender", size, None, dbos, (1 / 2, 10), **apart)


def batch(bench):
    """send_many, and 100 concurrent callers"""
    size, crowd = {"instances": bench.size(1000, 100)}, {"concurrency": bench.size(100, 10)}
    dbos = _dbos("orders", True, instances=crowd["concurrency"], **crowd)
    for store in bench.stores:
        callers = {f"{crowd['concurrency']} async callers": Job("durable.callers", {**size, **crowd}, store)}
        yield from _beside_others(bench, store, "`send_many` of 100", size, 100, dbos, (1 / 3, 100), **callers)


def latency(bench):
    """from send to the action starting, on PostgreSQL"""
    if POSTGRES in bench.stores:
        ours = Job("durable.latency", {"instances": bench.size(40, 4)}, POSTGRES)
        results = bench.compare(ours=ours, dbos=_dbos("latency", instances=bench.size(20, 4)))
        for label, percent, most in (("median", 50, 1 / 4), ("p99", 99, None)):
            figure, reference = (results[key].percentile(percent) for key in ("ours", "dbos"))
            name = f"{POSTGRES}, `send` to action in another process, {label}"
            yield Row(name, figure, "ms", "DBOS, in one process", reference, most=most)


def workers(bench):
    """1, 2 and 4 worker processes on PostgreSQL, and where the CPU time goes"""
    if POSTGRES in bench.stores:
        arguments = {"instances": bench.size(2000, 100), "batch": 100, "server": bench.postgres().process.pid}
        jobs = {str(n): Job("durable.orders", {**arguments, "processes": n}, POSTGRES) for n in (1, 2, 4)}
        for count, result in (results := bench.compare(**jobs)).items():
            parts = [part for part in ("sender", "workers", "server") if not isinstance(result[part], str)]
            cpu = ", ".join(f"{part} {result[part]:.2f} ({result[part + '_each']:.0f} µs an event)" for part in parts)
            name = f"{POSTGRES}, `send_many` of 100, worker processes: {count}"
            yield Row(name, result["rate"], RATE, f"{result['cores']:.2f} cores busy: {cpu}")
        yield Row(f"{POSTGRES}, four workers", results["4"]["rate"], RATE, "one", results["1"]["rate"], 0.9)


@contextmanager
def _filled(bench, store, populate, few, many):
    """Two databases that the job `populate` has filled. It gives the arguments of each, with its `url`."""
    with bench.database(store) as small, bench.database(store) as large:
        sizes = {"few": {"url": small, **few}, "many": {"url": large, **many}}
        for size in sizes.values():
            bench.run(Job(populate, size))
        if store == POSTGRES:
            bench.postgres().execute("CHECKPOINT")  # or writing out the load would be measured
        yield sizes


def million(bench):
    """1,000,000 waiting instances, each with a timer, beside 1,000"""
    few, many = bench.size((1000, 1_000_000), (200, 2000))
    arguments = {"events": bench.size(1000, 50), "idle_seconds": bench.size(3, 0.5)}
    for store in bench.stores:
        with _filled(bench, store, "scale.populate", {"instances": few}, {"instances": many}) as sizes:
            results = bench.compare(**{key: Job("scale.crowd", {**size, **arguments}) for key, size in sizes.items()})
        name = f"{store}, {many:,} waiting"
        for key, label, unit in (
            ("event", "an event", "µs"),
            ("waiting", "`list` of a common state", "ms"),
            ("flagged", "`list` of a rare state", "ms"),
            ("megabytes", "worker's memory", "MiB"),
        ):
            yield Row(f"{name}, {label}", results["many"][key], unit, f"with {few:,}", results["few"][key], most=1.5)
        yield Row(f"{name}, idle worker", results["many"]["idle"], "% of a core", most=1)


def history(bench):
    """an instance's 100,000th event, beside its 100th"""
    events = bench.size(100_000, 1000)
    for store in bench.stores:
        with bench.database(store) as url:
            bench.run(Job("scale.age", {"url": url, "events": events}))
            result = bench.compare(ours=Job("scale.late_events", {"url": url}))["ours"]
        yield Row(f"{store}, the {events:,}th event", result["old"], "µs", "the 100th", result["young"], most=1.2)


def drain(bench):
    """100,000 timers due together, and a backlog of that size"""
    few, many = bench.size((20_000, 100_000), (200, 1000))
    for store in bench.stores:
        for kind in ("timers", "queued events"):
            results = bench.compare(
                few=Job("scale.drain", {"kind": kind, "events": few}, store, is_slow=True),
                many=Job("scale.drain", {"kind": kind, "events": many}, store, is_slow=True),
                floor=_floor(bench, store, 100),
                batched=Job("durable.orders", {"instances": bench.size(1000, 100), "batch": 100}, store),
            )
            name, rate = f"{store}, {many:,} {kind}", results["many"]["rate"]
            yield Row(name, rate, RATE, "floor, 100 a commit", results["floor"]["rate"], 1 / 3)
            yield Row(name, rate, RATE, "`send_many` of 100", results["batched"]["rate"])
            peak, reference = (results[key]["megabytes"] for key in ("many", "few"))
            yield Row(f"{name}, worker's memory", peak, "MiB", f"with {few:,}", reference, most=1.5)


def flow(bench):
    """choosing among 10,000 tenants and 1,000,000 jobs beside 10 and 1,000, and keeping to a rate"""
    (few, short), (many, long) = bench.size(((10, 1000), (10_000, 1_000_000)), ((2, 100), (50, 1000)))
    jobs, seconds = bench.size(1000, 50), bench.size(4, 0.5)
    for store in bench.stores:
        backlogs = {"tenants": few, "jobs": short}, {"tenants": many, "jobs": long}
        with _filled(bench, store, "flow.populate", *backlogs) as sizes:
            large = sizes["many"]["url"]
            bench.warm(large)
            counts = {"jobs": jobs, "earlier": many}  # Every tenant has had a turn by then.
            results = bench.compare(**{key: Job("flow.choice", {**it, **counts}) for key, it in sizes.items()})
            name, beside = f"{store}, {many:,} tenants and {long:,} jobs", f"with {few:,} and {short:,}"
            for key, label, most in (("choice", "choosing a job", 1.5), ("job", "a whole job", None)):
                yield Row(f"{name}, {label}", results["many"][key], "µs", beside, results["few"][key], most=most)
            held = bench.compare(ours=Job("flow.held", {"url": large, "seconds": seconds, "rate": "5/s"}))["ours"]
            yield Row(f"{name}, worker held to 5/s", held["core"], "% of a core", most=5)
        held = bench.run(Job("flow.held", {"seconds": seconds, "rate": "1/day", "keys": many}, store))
        yield Row(f"{store}, worker with {many:,} keys that are all held", held["core"], "% of a core", most=5)
        count, rate = bench.size((200, 5), (20, 20))
        paid = bench.run(Job("flow.payouts", {"count": count, "rate": rate}, store))
        name = f"{store}, {count} payouts, two workers and one killed"
        yield Row(name, paid["rate"], "calls/s", "the limit", rate, 0.9)
        yield Row(f"{name}, busiest second", paid["busiest"], "calls", "the limit", rate, most=1)


def finding(bench):
    """a page of a selective query, and an event by key, among 1,000,000 instances beside 1,000"""
    few, many = bench.size((1000, 1_000_000), (200, 2000))
    for store in bench.stores:
        with _filled(bench, store, "finding.populate", {"instances": few}, {"instances": many}) as sizes:
            samples = bench.size(300, 10)
            bench.warm(sizes["many"]["url"])
            results = bench.compare(
                **{key: Job("finding.find", {**it, "samples": samples}) for key, it in sizes.items()}
            )
        for key, label in (
            ("inbox", "a page of a selective query, repeated"),
            ("any_inbox", "a page of a selective query, for a random team"),
            ("send", "an event by key"),
        ):
            name = f"{store}, {many:,} indexed instances, {label}"
            yield Row(name, results["many"][key], "ms", f"with {few:,}", results["few"][key], most=1.5)


def proof(bench):
    """proving a chart of 200,000 states, beside one of 50,000"""
    few, many = bench.size((125, 500), (1, 2))
    results = bench.compare(few=Job("proof.explore", {"size": few}), many=Job("proof.explore", {"size": many}))
    name, beside = f"Proving {400 * many:,} states", f"with {400 * few:,}"
    yield Row(name, results["many"]["seconds"], "s", most=60)
    for key, label, unit in (("each", "time", "µs a state"), ("bytes", "memory", "bytes a state")):
        yield Row(f"{name}, {label}", results["many"][key], unit, beside, results["few"][key] or 1, most=1.5)


def inspector(bench):
    """each page of the inspector, and its search, among 1,000,000 instances"""
    instances = bench.size(1_000_000, 400)
    for store in bench.stores:
        with bench.database(store) as url:
            bench.run(Job("finding.populate", {"url": url, "instances": instances}))
            yield from inspector_rows(bench, store, url, instances)


def inspector_rows(bench, store, url, instances):
    bench.run(Job("inspector.add_troubles", {"url": url}))
    bench.warm(url)
    arguments = {"url": url, "instances": instances, "samples": bench.size(9, 1)}
    result = bench.compare(ours=Job("inspector.pages", arguments))["ours"]
    for page in result.rounds[0]["partial"]:
        note = "says what it left out" if any(each["partial"][page] for each in result.rounds) else ""
        most = None if page.endswith("on request") else 200
        yield Row(f"{store}, {instances:,} instances, {page}", result[page], "ms", note, most=most)


def chart(bench):
    """loading 10,000 states, and the size of caches"""
    few, many = bench.size((1000, 10_000), (100, 1000))
    results = bench.compare(few=Job("memory.load", {"states": few}), many=Job("memory.load", {"states": many}))
    figure, reference = (results[key]["each"] for key in ("many", "few"))
    yield Row(f"Loading {many:,} states", figure, "µs a state", f"with {few:,}", reference, most=1.5)
    for novelty, events in (("configurations", bench.size(36_000, 12_000)), ("names", bench.size(540_000, 150_000))):
        held = bench.run(Job("memory.caches", {"novelty": novelty, "events": events}))
        name = f"Memory held over {events:,} events with new {novelty}"
        yield Row(name, held["peak"], "blocks", "over the first third", held["early"], most=1.5)


def imports(bench):
    """web, broker and host libraries that short commands import"""
    for command in ("--help", "show"):
        count = bench.run(Job("imports.heavy", {"command": command}, "SQLite"))["count"]
        yield Row(f"`perdure {command}`, web, broker and host libraries", count, "imported", most=0)


GROUPS = {
    group.__name__: group
    for group in (
        memory,
        single,
        batch,
        latency,
        workers,
        million,
        history,
        drain,
        flow,
        finding,
        proof,
        inspector,
        chart,
        imports,
    )
}
