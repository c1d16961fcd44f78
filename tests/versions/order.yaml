# The typed order of tests/typed_order.py, as it was before it moved to Python.
id: order
version: "1"
initial: waiting
context: {paid: "0", notes: [], ship_by: null, reserved: []}
states:
  waiting:
    after: {30d: lapsed}
    on:
      PAY:
        target: paying
        guard: covers
        context: {paid: {"@expr": event.amount}, method: {"@expr": event.method}}
  paying:
    defer: [SHIP]
    invoke:
      id: payment
      src: charge
      input: {amount: {"@expr": context.paid}}
      onDone: {target: reserving, context: {charge_id: {"@expr": event.output.id}}}
      onError: waiting
  reserving:
    invoke:
      src: reserve
      each: context.lines
      concurrency: 2
      onDone: {target: packing, context: {reserved: {"@expr": event.output}, ship_by: "2030-01-03T00:00:00Z"}}
  packing:
    after: {due: lapsed}
    on: {SHIP: shipping}
  shipping: {type: final}
  lapsed: {type: final}
delays:
  due: {at: context.ship_by}
