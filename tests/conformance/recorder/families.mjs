// Draws a random chart with its children and a grandchild, which are invoked, spawned, stopped and sent to.
export const EVENTS = ['A', 'B', 'C', 'D'];
const DOWN = ['PING', 'POKE'];
const UP = ['PONG', 'NEWS'];
const bump = { type: 'xstate.assign', context: { n: { '@expr': 'context.n + 1' } } };

function drawMember({ int, odds, pick }, id, sources, hasHub) {
  const isRoot = id === 'root';
  const keys = ['a', 'b', 'c'].slice(0, int(2, 3));
  const canEnd = odds(isRoot ? 0.2 : 0.6);
  const spawned = sources.length && odds(0.7) ? pick(sources) : null;
  let serial = 0;
  const action = () => ({ type: `do${serial++}` });
  const input = () => ({ n: { '@expr': 'context.n % 5' } });
  const maybeLater = (send) => (odds(0.3) ? { ...send, delay: int(1, 60) * 7, ...(odds(0.5) ? { id: `later${serial++}` } : {}) } : send);
  const message = (types) => ({ type: pick(types), n: { '@expr': 'context.n' } });
  const spawn = () => [
    { type: 'xstate.stopChild', id: 'w' },
    { type: 'xstate.spawnChild', src: spawned, id: 'w', input: input() },
  ];
  // `children` are those that should be running. An answer is seldom answered, or most charts would never rest.
  const actions = (children, { mayForward = false, talks = 1 } = {}) => {
    const list = [action(), bump];
    if (spawned && odds(0.15 * talks)) list.push(...spawn());
    for (const to of [...children, ...(spawned ? ['w'] : [])].filter(() => odds(0.4 * talks))) {
      list.push(maybeLater(mayForward && odds(0.3) ? { type: 'xstate.forwardTo', to } : { type: 'xstate.sendTo', to, event: message(DOWN) }));
    }
    if (!isRoot && odds(0.55 * talks)) list.push(maybeLater({ type: 'xstate.sendParent', event: message(UP) }));
    if (hasHub && odds(0.12 * talks)) list.push({ type: 'xstate.sendTo', to: { system: 'hub' }, event: message(['NOTE']) });
    if (spawned && odds(0.06)) list.push({ type: 'xstate.stopChild', id: 'w' });
    if (odds(0.1)) list.push({ type: 'xstate.cancel', id: `later${int(0, serial)}` });
    return list;
  };
  const transition = (children, options) => {
    const t = { actions: actions(children, options) };
    if (odds(0.5)) t.target = `#${id}.${canEnd && odds(0.2) ? 'end' : pick(keys)}`;
    if (t.target && odds(0.4)) t.reenter = true;
    if (odds(0.15)) t.guard = { '@expr': `context.n % 2 == ${int(0, 1)}` };
    return t;
  };
  const adding = (value, t) => ({ ...t, actions: [{ type: 'xstate.assign', context: { n: { '@expr': `(context.n + ${value}) % 1000` } } }, ...t.actions] });
  const quiet = { talks: 0.3 };
  const states = {};
  for (const key of keys) {
    const state = (states[key] = { on: {} });
    const children = sources.length ? ['k', 'j'].slice(0, pick([0, 1, 1, 1, 2])) : [];
    state.invoke = children.map((child) => ({
      id: child,
      src: pick(sources),
      input: input(),
      onDone: adding('event.output.n', transition([], quiet)),
      ...(isRoot || odds(0.5) ? { onError: transition([], quiet) } : {}),
      ...(odds(0.25) ? { onSnapshot: adding('event.snapshot.context.n', transition([], { talks: 0 })) } : {}),
    }));
    if (!isRoot && odds(0.25)) state.invoke.push({ id: 'task', src: 'task', onDone: transition(children) });
    state.entry = odds(0.5) ? actions(children, { talks: 0.7 }) : [action()];
    state.exit = odds(0.2) ? actions(children, quiet) : [action()];
    for (const event of EVENTS.filter(() => odds(isRoot ? 0.85 : 0.4))) state.on[event] = transition(children, { mayForward: true });
    for (const event of isRoot ? [] : DOWN.filter(() => odds(0.8))) state.on[event] = adding('event.n', transition(children, { mayForward: true }));
    for (const event of sources.length ? UP.filter(() => odds(0.8)) : []) state.on[event] = adding('event.n', transition(children, quiet));
    if (odds(0.25)) state.after = { [int(1, 40) * 11]: transition(children) };
  }
  if (canEnd) states.end = { type: 'final', entry: actions([], quiet) };
  const on = { '*': { actions: [action(), bump] } }; // So every event changes the snapshot that a parent may watch.
  if (spawned) {
    on['xstate.done.actor.w'] = adding('event.output.n', { actions: [action(), bump] });
    if (isRoot) on['xstate.error.actor.w'] = { actions: [action(), bump] };
  }
  return {
    id,
    initial: 'a',
    context: { n: isRoot ? 0 : { '@expr': 'input.n' } },
    entry: [action(), ...(spawned && odds(0.8) ? spawn() : [])],
    exit: [action()],
    ...(isRoot && hasHub ? { invoke: { id: 'h', src: 'hub', systemId: 'hub' } } : {}),
    on,
    states,
    output: { n: { '@expr': 'context.n' } },
  };
}

// By id, with each chart before those that start it.
export function drawFamily(roll) {
  const hasHub = roll.odds(0.3);
  const sum = { type: 'xstate.assign', context: { n: { '@expr': 'context.n + event.n' } } };
  const charts = hasHub ? { hub: { id: 'hub', context: { n: 0 }, entry: { type: 'do0' }, on: { NOTE: { actions: [{ type: 'do1' }, sum] } } } } : {};
  const below = roll.odds(0.4) ? ['grandchild'] : [];
  for (const id of below) charts[id] = drawMember(roll, id, [], hasHub);
  const children = ['first', 'second'].slice(0, roll.int(1, 2));
  for (const id of children) charts[id] = drawMember(roll, id, id === 'first' ? below : [], hasHub);
  return { ...charts, root: drawMember(roll, 'root', children, hasHub) };
}
