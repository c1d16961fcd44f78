# The chart of claims.py, in YAML. Expressions have no decimals, so whatever touches money is a function here too.
id: claim
initial: draft
context: {items: [], documents: [], award: "0", offer_ends: null, payment: null}
schemas:
  input: NewClaim
  events: {AddItem: AddItem, Upload: Upload, CorrectIban: CorrectIban}
delays:
  offerEnds: {at: context.offer_ends}
states:
  draft:
    defer: Upload
    after: {30 days: lapsed}
    on:
      Withdraw: withdrawn
      AddItem: {context: {items: {"@expr": "context.items + [event.item]"}}}
      Submit: {target: intake, guard: {"@expr": len(context.items) > 0}}
  intake:
    type: parallel
    on: {Withdraw: withdrawn}
    onDone: triage
    states:
      documents:
        initial: awaiting
        states:
          awaiting:
            on:
              Upload: {context: {documents: {"@expr": "context.documents + [event.name]"}}}
            always: {target: complete, guard: {"@expr": len(context.documents) >= len(context.items)}}
            after:
              7 days: {target: awaiting, reenter: true, actions: remind}
          complete: {type: final}
      policy:
        initial: verifying
        states:
          verifying:
            invoke:
              src: verify_cover
              retry: 3
              timeout: 30s
              onDone: valid
              onError: {target: "#claim.rejected", guard: {"@expr": "event.error.type == 'NoCover'"}}
          valid: {type: final}
      fraud:
        initial: scoring
        states:
          scoring:
            invoke:
              src: fraud_score
              onDone: [{target: clear, guard: {"@expr": event.output < 0.8}}, flagged]
              onError: flagged
          flagged:
            on: {Approve: clear, Reject: "#claim.rejected"}
          clear: {type: final}
  triage:
    choice:
      - {target: settlement, when: is_small, context: {award: {"@function": claimed}}}
      - {target: assessment}
  assessment:
    initial: estimating
    on: {Withdraw: withdrawn, Hold: on_hold}
    states:
      estimating:
        invoke:
          src: estimate
          each: context.items
          concurrency: 4
          onDone: {target: review, context: {award: {"@function": total}}}
          onError: "#claim.on_hold"
      review:
        initial: adjuster
        on: {Reject: "#claim.rejected"}
        states:
          adjuster:
            after: {5 days: supervisor}
            on:
              Approve: [{target: "#claim.offer", guard: is_within_authority}, supervisor]
          supervisor:
            on: {Approve: "#claim.offer"}
      where_it_was: {history: deep}
  on_hold:
    defer: [Approve, Reject]
    on: {Withdraw: withdrawn, Resume: assessment.where_it_was}
  offer:
    entry:
      - {type: "@xstate.assign", context: {offer_ends: {"@expr": "iso(now + duration('14 days'))"}}}
      - {type: "@xstate.emit", event: {type: Offered, award: {"@expr": context.award}}}
    after: {offerEnds: lapsed}
    on: {Withdraw: withdrawn, Accept: settlement, Dispute: appeal}
  appeal:
    on:
      Approve: {target: offer, context: {award: {"@function": claimed}}}
      Reject: offer
  settlement:
    initial: paying
    onDone: paid
    states:
      paying:
        invoke:
          src: transfer
          settle: true
          onDone: {target: transferred, context: {payment: {"@expr": event.output}}}
          onError: {target: bounced, guard: {"@expr": "event.error.type == 'UnknownAccount'"}}
      bounced:
        on:
          CorrectIban: {target: paying, context: {iban: {"@expr": event.iban}}}
      transferred: {type: final}
  paid: {type: final, output: {"@expr": context.award}}
  rejected: {type: final}
  lapsed: {type: final}
  withdrawn: {type: final}
