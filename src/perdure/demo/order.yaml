id: order
initial: paying
context: {order: null, cents: 0, card: good, ship_within: 2 days, ship_by: null, charge: null, invoice: null}
delays:
  deadline: {at: context.ship_by}
states:
  paying:
    # Whether there is anything to refund is known only once the provider has answered.
    defer: CANCEL
    invoke:
      id: charge
      src: charge
      input: {order: {"@expr": context.order}, cents: {"@expr": context.cents}, card: {"@expr": context.card}}
      retry: {max_retries: 3, base_delay: 300ms}
      onDone:
        target: fulfilling
        context:
          charge: {"@expr": event.output}
          ship_by: {"@expr": now + duration(context.ship_within)}
      # After any other failure the card may have been charged, so that is left to an operator.
      onError: {target: declined, guard: {"@expr": event.error.type == 'CardDeclined'}}
  fulfilling:
    type: parallel
    after: {deadline: refunding}
    on: {CANCEL: refunding}
    onDone: shipped
    states:
      parcel:
        initial: packing
        states:
          packing:
            entry: askWarehouse
            on: {PACKED: packed}
          packed: {type: final}
      invoice:
        initial: writing
        states:
          writing:
            invoke:
              id: invoice
              src: writeInvoice
              input: {order: {"@expr": context.order}}
              onDone: {target: written, context: {invoice: {"@expr": event.output}}}
              # An invoice or a refund that fails for good is an incident, and waits for an operator.
              meta: {noqa: no-error-path}
          written: {type: final}
  refunding:
    invoke:
      id: refund
      src: refund
      input: {order: {"@expr": context.order}, cents: {"@expr": context.cents}}
      onDone: refunded
      meta: {noqa: no-error-path}
  shipped:
    type: final
    output: {outcome: shipped, charge: {"@expr": context.charge}, invoice: {"@expr": context.invoice}}
  refunded:
    type: final
    output: {outcome: refunded, charge: {"@expr": context.charge}, refund: {"@expr": event.output}}
  declined:
    type: final
    output: {outcome: declined}
