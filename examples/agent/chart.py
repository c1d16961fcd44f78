"""A support agent: a conversation that calls tools, and asks a person before the risky ones.

The model and the tools are scripted. Put your own in `think` and `run_tool`.
"""

import time
from pathlib import Path

from pydantic import BaseModel

import perdure
from perdure import EffectInfo

MAX_ROUNDS = 10
# The chart, and not the model, says which tools need no approval.
SAFE_TOOLS = {"find_order", "read_policy"}


class Call(BaseModel):
    tool: str


class Message(BaseModel):
    role: str
    text: str


class Conversation(BaseModel):
    messages: list[Message] = []
    calls: list[Call] = []
    rounds: int = 0


class Reply(BaseModel):
    text: str = ""
    calls: list[Call] = []


class Ask(BaseModel):
    text: str


class Approve(BaseModel): ...


class Deny(BaseModel): ...


class Leave(BaseModel): ...


def note(folder: Path, line: str) -> None:
    with (folder / "calls.log").open("a") as log:
        log.write(f"{line}\n")


call = perdure.Chart("call", Call)
checking, asking, running = call.choice("checking"), call.state("asking"), call.state("running")
checking.always(to=running, when=lambda call: call.tool in SAFE_TOOLS)
checking.always(to=asking)
denied = call.final("denied", output=lambda call: "denied")
asking.on(Approve, to=running)
asking.on(Deny, to=denied)
asking.after("1 day", to=denied)


def request(folder: Path, path: str, effect: EffectInfo) -> str:
    """Stands for a call to another service, which is given the step's own key."""
    note(folder, f"{path} {effect.idempotency_key}")
    while path == "send_receipt" and (folder / "outage").exists():
        time.sleep(0.05)
    return {"find_order": "a kettle, 42 euros", "read_policy": "30 days to return"}.get(path, "done")


@running.invoke
def run_tool(call: Call, deps: Path, effect: EffectInfo) -> str:
    if call.tool != "refund":
        return request(deps, call.tool, effect)
    for name in ("reverse_charge", "book_pickup", "send_receipt"):
        effect.step(name, request, deps, name)
    return "refunded"


run_tool.done(to=call.final("done", output=lambda call, result: result))

agent = perdure.Chart("agent", Conversation)
listening, thinking, calling = agent.state("listening"), agent.state("thinking"), agent.state("calling")
listening.on(Leave, to=agent.final("closed"))


@listening.on(Ask, to=thinking)
def add_question(chat: Conversation, event: Ask) -> None:
    chat.messages.append(Message(role="user", text=event.text))
    chat.rounds = 0


@thinking.invoke
async def think(chat: Conversation, effect: EffectInfo) -> Reply:
    last = chat.messages[-1]
    if last.role == "user":
        tools = ["refund"] if "refund" in last.text else ["find_order", "read_policy"]
        return Reply(calls=[Call(tool=each) for each in tools])
    answer = f"I found: {last.text}."
    for word in answer.split():
        effect.progress(f"{word} ")
    return Reply(text=answer)


def wants_tools(chat: Conversation, reply: Reply) -> bool:
    return bool(reply.calls) and chat.rounds < MAX_ROUNDS


@think.done(to=calling, when=wants_tools)
def plan_calls(chat: Conversation, reply: Reply) -> None:
    chat.calls, chat.rounds = reply.calls, chat.rounds + 1


def add_answer(chat: Conversation, reply: Reply) -> None:
    chat.messages.append(Message(role="agent", text=reply.text))


think.done(to=listening).update(add_answer).emit({"type": "Answered"})


@calling.invoke_children(call, each=lambda chat: chat.calls).collect(to=thinking)
def add_results(chat: Conversation, results: list[str | perdure.Failure]) -> None:
    chat.messages.append(Message(role="tool", text="; ".join(map(str, results))))
