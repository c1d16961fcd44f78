// Random charts without children, each run on XState 5 and XState 6. A trace is kept if the two agree.
import { evaluate, installed, rewrite, virtualClock } from './common.mjs';

const [v5, v6] = [installed('xstate5'), installed('xstate6')];
const EVENTS = ['A', 'B', 'C', 'D', 'job.ok', 'job.failed'];
const RAISED = ['R1', 'R2'];
const STEPS = 20;

function drawChart(tier, { int, odds, pick }) {
  const nodes = [];
  let serial = 0;
  const grow = (parent, key, type, depth) => {
    const node = { parent, key, type, kids: [], json: { id: `s${nodes.length}` } };
    nodes.push(node);
    if (type === 'final' || type === 'parallel' || type === 'history') node.json.type = type;
    if (type === 'history') node.json.history = pick(['shallow', 'deep']);
    if (type !== 'compound' && type !== 'parallel') return node;
    const keys = ['a', 'b', 'c'].slice(0, int(2, type === 'parallel' ? 2 : 3));
    for (const k of keys) {
      const deeper = depth < 3 && nodes.length < 14;
      const kind = type === 'parallel' ? (depth < 3 ? 'compound' : 'atomic')
        : deeper && odds(0.35) ? 'compound' : deeper && depth < 2 && odds(0.3) ? 'parallel' : 'atomic';
      node.kids.push(grow(node, k, kind, depth + 1));
    }
    if (type === 'compound') {
      node.json.initial = pick(keys);
      if (odds(parent ? 0.5 : 0.25)) node.kids.push(grow(node, 'end', 'final', depth + 1));
    }
    if (parent && odds(0.35)) {
      const history = grow(node, 'past', 'history', depth + 1);
      if (type === 'compound' && odds(0.4)) history.json.target = pick(keys);
      node.kids.push(history);
    }
    node.json.states = Object.fromEntries(node.kids.map((k) => [k.key, k.json]));
    return node;
  };
  const root = grow(null, '', odds(0.25) ? 'parallel' : 'compound', 0);
  const inner = nodes.slice(1);
  const bump = { type: '@xstate.assign', context: { n: { '@expr': 'context.n + 1' } } };
  const target = (from) => {
    const regions = nodes.filter((n) => n.parent && n.type === 'parallel' && n.kids[0].kids.length);
    if (regions.length && odds(0.08)) return pick(regions).kids.slice(0, 2).map((r) => `#${r.kids[int(0, 1)].json.id}`);
    const special = inner.filter((n) => n.type === 'history' || (n.type === 'final' && n.parent === from.parent));
    if (special.length && odds(0.2)) return `#${pick(special).json.id}`;
    if (from.kids.length && odds(0.25)) return `.${pick(from.kids).key}`;
    if (from.parent?.type === 'compound' && odds(0.6)) {
      const sibling = pick(from.parent.kids);
      return sibling.kids.length && odds(0.4) ? `${sibling.key}.${pick(sibling.kids).key}` : sibling.key;
    }
    return `#${pick(inner).json.id}`;
  };
  const guard = () => pick([
    { '@expr': `context.n % 2 == ${int(0, 1)}` },
    { '@expr': `context.n < ${int(1, 6)}` },
    { type: 'xstate.stateIn', params: { stateId: `#${pick(inner.filter((n) => n.type !== 'history')).json.id}` } },
  ]);
  const transition = (from, { raises = false, guarded = odds(0.25) } = {}) => {
    const t = { actions: [{ type: `t${serial++}` }] };
    if (odds(0.88)) t.target = target(from);
    if (t.target && from.parent && odds(0.2)) t.reenter = true;
    if (guarded) t.guard = guard();
    if (odds(0.4)) t.actions.push(bump);
    if (raises && odds(0.2)) t.actions.push({ type: '@xstate.raise', event: { type: pick(RAISED) } });
    if (raises && tier === 'timers' && odds(0.2)) {
      t.actions.push({ type: '@xstate.raise', event: { type: pick(RAISED) }, delay: int(1, 40) * 7, id: `later${serial}` });
    }
    if (tier === 'timers' && odds(0.1)) t.actions.push({ type: '@xstate.cancel', id: `later${int(0, serial)}` });
    return t;
  };
  for (const node of nodes.filter((n) => n.type !== 'history')) {
    const { json } = node;
    json.entry = [{ type: `enter_${json.id}` }];
    json.exit = [{ type: `exit_${json.id}` }];
    if (odds(0.1)) json.entry.push(bump);
    if (node.type === 'final') continue;
    json.on = {};
    for (let i = int(node.kids.length ? 0 : 2, node.kids.length ? 1 : 3); i > 0; i--) {
      json.on[pick(EVENTS)] = odds(0.2)
        ? [transition(node, { raises: true, guarded: true }), transition(node)]
        : transition(node, { raises: true });
    }
    if (odds(0.3)) json.on[pick(RAISED)] = transition(node);
    if (odds(0.08)) json.on['job.*'] = transition(node);
    if (tier === 'structure' && !node.kids.length && odds(0.04)) json.on['*'] = transition(node);
    if (!node.kids.length && odds(0.12)) {
      json.always = { target: target(node), guard: { '@expr': `context.n % 4 == ${int(0, 3)}` }, actions: [{ type: `t${serial++}` }, bump] };
    }
    if (node.parent && node.kids.length && odds(0.6)) json.onDone = transition(node);
    if (tier === 'timers' && odds(0.4)) json.after = { [int(1, 30) * 11]: transition(node) };
    if (tier === 'invokes' && node.parent && odds(0.35)) {
      json.invoke = { id: `task_${json.id}`, src: 'task', input: { name: `task_${json.id}` }, onDone: transition(node), onError: transition(node) };
    }
  }
  return { ...root.json, context: { n: 0 } };
}

const actionNames = (chart) => [...JSON.stringify(chart).matchAll(/"type":"((?:t\d|enter_|exit_)\w*)"/g)].map((m) => m[1]);

const builders = {
  5: (chart, actions, task) => v5.createMachine({
    options: { maxIterations: 200 },
    ...rewrite(chart, (x) => {
      if (x?.type === '@xstate.assign') return v5.assign({ n: x.context.n });
      if (x?.type === '@xstate.raise') return v5.raise(x.event, x.delay ? { delay: x.delay, id: x.id } : undefined);
      if (x?.type === '@xstate.cancel') return v5.cancel(x.id);
      if (x?.type === 'xstate.stateIn') return v5.stateIn(x.params.stateId);
      return x?.['@expr'] ? ({ context }) => evaluate(x['@expr'], context) : x;
    }),
  }, { actions, actors: { task: v5.fromPromise(task) } }),
  6: (chart, actions, task) => v6.createMachineFromConfig({
    '@exprLang': 'js',
    ...rewrite(chart, (x) => {
      if (!x?.states) return x;
      // XState 6 wants every history state's default spelled out, and its JSON has no `onDone`.
      const defaults = x.initial ?? Object.keys(x.states).filter((key) => key !== 'past');
      if (x.states.past) x.states.past.target ??= defaults;
      if (!x.onDone) return x;
      return { ...x, on: { ...x.on, 'xstate.done.state': { ...x.onDone, matches: { stateId: x.id } } } };
    }),
  }, {
    actions,
    actors: { task: v6.createAsyncLogic({ run: task }) },
    evaluators: { js: ({ source, scope }) => evaluate(source, scope.context) },
  }),
};

async function trace(version, chart, chooseStep) {
  let ran = [];
  const tasks = {};
  const clock = virtualClock();
  const actions = Object.fromEntries(actionNames(chart).map((name) => [name, () => void ran.push(name)]));
  const task = ({ input }) => new Promise((resolve, reject) => (tasks[input.name] = { resolve, reject }));
  const actor = (version === 5 ? v5 : v6).createActor(builders[version](chart, actions, task), { clock });
  actor.subscribe({ error() {} });
  const steps = [];
  for (let step = { start: true }; step;) {
    if (step.start) actor.start();
    if (step.send) actor.send({ type: step.send });
    if (step.advance) clock.advance(step.advance);
    if (step.resolve) tasks[step.resolve]?.resolve('result');
    if (step.reject) tasks[step.reject]?.reject(new Error('failed'));
    await new Promise(setImmediate);
    const { status, value, context, children } = actor.getSnapshot();
    if (status === 'error') return null;
    steps.push({ do: step, status, value, context, actions: ran });
    ran = [];
    const running = Object.keys(children).filter((id) => children[id]?.getSnapshot().status === 'active');
    step = status === 'active' && chooseStep(steps.length, running);
  }
  return steps;
}

// A chart whose active states are not one child per compound state and all per parallel is no reference.
const legal = (node, value) => !node.states ? Object.keys(value ?? {}).length === 0
  : node.type === 'parallel'
    ? Object.entries(node.states).every(([k, s]) => s.type === 'history' || (value[k] !== undefined && legal(s, value[k])))
    : typeof value === 'string' ? !node.states[value].states
      : Object.keys(value).length === 1 && legal(node.states[Object.keys(value)[0]], Object.values(value)[0]);
const canonical = (x) => JSON.stringify(rewrite(x, (y) =>
  y && typeof y === 'object' && !Array.isArray(y) ? Object.fromEntries(Object.entries(y).sort(([a], [b]) => a.localeCompare(b))) : y));

// Every state that is entered was not active, and every state that is left was.
function balanced(steps) {
  const active = new Set();
  return steps.flatMap((s) => s.actions).every((name) => {
    const [verb, id] = name.split('_');
    return verb === 'enter' ? !active.has(id) && active.add(id) : verb !== 'exit' || active.delete(id);
  });
}

export async function record(tier, roll) {
  const chart = drawChart(tier, roll);
  const first = await trace(5, chart, (i, running) => i > STEPS ? null
    : tier === 'timers' && roll.odds(0.4) ? { advance: roll.int(1, 20) * 13 }
      : running.length && roll.odds(0.4) ? { [roll.pick(['resolve', 'resolve', 'reject'])]: roll.pick(running) }
        : { send: roll.pick(EVENTS) });
  if (!first) return 'looped';
  if (first.filter((s) => s.actions.length).length < 5) return 'dull';
  if (!balanced(first) || !first.every((s) => legal(chart, s.value))) return 'illegal';
  const second = await trace(6, chart, (i) => first[i]?.do).catch(() => null);
  return canonical(first) === canonical(second) ? { chart, steps: first } : 'disagreed';
}
