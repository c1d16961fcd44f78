"""An expense claim on Inngest. Serve it with `INNGEST_DEV=1 uvicorn app:app`."""

import fastapi
import inngest
import inngest.fast_api

import perdure
from perdure.hosts.inngest import RelayHost


def pay(context, effect):
    print(f"Paying {context['cents']} cents under the key {effect.idempotency_key}")
    return {"paid": context["cents"]}


chart = {
    "id": "claim",
    "initial": "submitted",
    "states": {
        "submitted": {"on": {"APPROVE": "paying", "REJECT": "rejected"}, "after": {"30 days": "rejected"}},
        "paying": {"invoke": {"src": "pay", "retry": {"max_retries": 3}, "onDone": "paid"}},
        "paid": {"type": "final", "output": {"@expr": "event.output"}},
        "rejected": {"type": "final"},
    },
}
client = inngest.Inngest(app_id="expenses")
host = RelayHost(client, [perdure.load(chart, actors={"pay": pay})])


@client.create_function(fn_id="tell", trigger=inngest.TriggerEvent(event="perdure/ended"))
async def tell(ctx: inngest.Context):
    print(f"Claim {ctx.event.data['actorId']!r} has ended with {ctx.event.data['output_json']}")


app = fastapi.FastAPI()
inngest.fast_api.serve(app, client, [*host.functions, tell])
