// Runs a random family of charts on XState 5. A step that meets a difference which docs/xstate.md lists is left out,
// and another is drawn. That is decided from XState's run alone.
import { installed, rewrite, virtualClock } from './common.mjs';
import { drawFamily, EVENTS } from './families.mjs';

const xstate = installed('xstate5');
const [STEPS, TRIES, MAX_MESSAGES] = [16, 32, 60];
const BUILT_INS = {
  assign: (x) => xstate.assign(computed(x.context)),
  cancel: (x) => xstate.cancel(x.id),
  forwardTo: (x) => xstate.forwardTo(x.to, x),
  sendParent: (x) => xstate.sendParent(computed(x.event), x),
  sendTo: (x) => xstate.sendTo(x.to.system ? ({ system }) => system.get(x.to.system) ?? 'nobody' : x.to, computed(x.event), x),
  spawnChild: (x) => xstate.spawnChild(x.src, { id: x.id, input: x.input }),
  stopChild: (x) => xstate.stopChild(x.id),
};
const computed = (data) => (scope) => rewrite(data, (x) => (typeof x === 'function' ? x(scope) : x));
const isActive = (actor) => actor.getSnapshot().status === 'active';

// Watches the messages of one run. `difference` is the first reason for which perdure may do otherwise.
class Observer {
  difference = null;
  messages = [];
  known = new Map(); // By actor, the messages that came before its present, in any order of delivery.
  sent = new WeakMap();

  knownTo(actor) {
    if (!this.known.has(actor)) this.known.set(actor, new Set(actor._parent ? this.knownTo(actor._parent) : []));
    return this.known.get(actor);
  }

  // All is at rest, so what follows is in order with all that came before.
  rest() {
    this.messages = [];
  }

  send(from, to, before = this.knownTo(from)) {
    const message = { from, to, before: new Set(before) };
    if (this.messages.some((other) => other.to === to && other.from !== from && !before.has(other))) this.difference ??= 'race';
    this.messages.push(message);
    return message;
  }

  relay(from, to, event) {
    const copy = { ...event };
    if (!from || from === to) return copy;
    // A message for a system id goes up through each parent in perdure, and so races with what those get.
    for (let hop = from; to.systemId && hop._parent; hop = hop._parent) {
      this.send(hop, hop._parent, this.knownTo(from));
      if (!isActive(hop._parent)) this.difference ??= 'race';
    }
    this.sent.set(copy, this.send(from, to));
    if (this.messages.length > MAX_MESSAGES) this.difference ??= 'endless';
    return copy;
  }

  receive(actor, snapshot, event) {
    const message = event.type === 'xstate.stop' ? this.send(actor._parent, actor) : this.sent.get(event);
    if (!message) return;
    message.wasReceived = true;
    for (const each of [message, ...message.before]) this.knownTo(actor).add(each);
    // A stop empties XState's mailbox, where perdure's stop waits for its turn.
    if (event.type === 'xstate.stop' && this.messages.some((each) => each.to === actor && !each.wasReceived)) this.difference ??= 'race';
    const isResult = /^xstate\.(done|error|snapshot)\./.test(event.type);
    if (isResult && snapshot.children[message.from.id] !== message.from) this.difference ??= 'late result';
  }
}

function machinesOf(charts, observer, log, tasks) {
  const task = xstate.fromPromise(({ self }) => new Promise((resolve, reject) => tasks.set(self, { resolve, reject })));
  const actors = { task };
  for (const [id, chart] of Object.entries(charts)) {
    const config = rewrite(chart, (x) => {
      if (x?.['@expr']) return new Function('{ context, event, input }', `return ${x['@expr']}`);
      if (x?.input) x = { ...x, input: computed(x.input) };
      if (x?.output) x = { ...x, output: computed(x.output), context: computed(x.context) };
      if (/^do\d/.test(x?.type)) return ({ self }) => log(self, x.type);
      return x?.type?.startsWith('xstate.') ? BUILT_INS[x.type.slice(7)](x) : x;
    });
    const machine = (actors[id] = xstate.createMachine(config, { actors: { ...actors } }));
    const { transition } = machine;
    machine.transition = (snapshot, event, scope) => {
      observer.receive(scope.self, snapshot, event);
      try {
        return transition(snapshot, event, scope);
      } catch (error) {
        observer.difference ??= 'send to nobody';
        throw error;
      }
    };
    const { getInitialSnapshot } = machine;
    machine.getInitialSnapshot = (...given) => {
      const snapshot = getInitialSnapshot(...given);
      if (snapshot.status === 'error') observer.difference ??= 'send to nobody';
      return snapshot;
    };
  }
  return actors;
}

// Gives what does one step, and answers with what is then seen or with the name of a difference.
function begin(charts) {
  const [observer, tasks, names, starts] = [new Observer(), new Map(), new Map(), {}];
  let ran = {};
  // `k#2/w#1` is the first `w` of the root's second `k`.
  const nameOf = (actor) => {
    if (!actor._parent) return '';
    if (!names.has(actor)) {
      const path = `${nameOf(actor._parent)}/${actor.id}`.replace(/^\//, '');
      names.set(actor, `${path}#${(starts[path] = (starts[path] ?? 0) + 1)}`);
      observer.knownTo(actor);
    }
    return names.get(actor);
  };
  const log = (actor, name) => (ran[nameOf(actor)] ??= []).push(name);
  const clock = virtualClock((isTie) => {
    observer.rest();
    if (isTie) observer.difference ??= 'race';
  });
  const root = xstate.createActor(machinesOf(charts, observer, log, tasks).root, { clock });
  const relay = root.system._relay;
  root.system._relay = (from, to, event) => observer.difference || relay(from, to, observer.relay(from, to, event));
  const { scheduler } = root.system;
  const { schedule } = scheduler;
  scheduler.schedule = (from, to, event, delay, id) => {
    if (`${from.sessionId}.${id}` in root.system.getSnapshot()._scheduledEvents) observer.difference ??= 'timer id in use';
    schedule(from, to, event, delay, id);
  };
  root.subscribe({ error() {} });
  const running = (actor, prefix = '') => Object.entries(isActive(actor) && actor.getSnapshot().children || {})
    .filter(([, child]) => child && isActive(child))
    .flatMap(([id, child]) => [[prefix + id, child], ...running(child, `${prefix}${id}/`)]);
  const shown = (actor) => (({ value, context }) => (context ? { value, context } : null))(actor.getSnapshot());
  return async (step) => {
    observer.rest();
    const task = tasks.get(Object.fromEntries(running(root))[step.resolve ?? step.reject]);
    if (step.start) root.start();
    if (step.send) root.send({ type: step.send });
    if (step.advance) clock.advance(step.advance);
    if (step.resolve) task.resolve('result');
    if (step.reject) task.reject(new Error('failed'));
    await new Promise(setImmediate);
    const [actions, { status }] = [ran, root.getSnapshot()];
    ran = {};
    const children = Object.fromEntries(running(root).map(([path, child]) => [path, shown(child)]));
    return observer.difference ?? { do: step, status, ...shown(root), children, actions };
  };
}

export async function record(kind, roll, note) {
  const charts = drawFamily(roll);
  let perform = begin(charts);
  const steps = [await perform({ start: true })];
  if (typeof steps[0] === 'string') return `${steps[0]} at the start`;
  for (let i = 0; i < TRIES && steps.length <= STEPS && steps.at(-1).status === 'active'; i++) {
    const tasks = Object.keys(steps.at(-1).children).filter((path) => path.endsWith('task'));
    const seen = await perform(roll.odds(0.3) ? { advance: roll.int(1, 20) * 13 }
      : tasks.length && roll.odds(0.3) ? { [roll.pick(['resolve', 'reject'])]: roll.pick(tasks) }
        : { send: roll.pick(EVENTS) });
    note(typeof seen === 'string' ? `step: ${seen}` : 'step');
    if (typeof seen !== 'string') {
      steps.push(seen);
      continue;
    }
    perform = begin(charts);
    for (const step of steps) await perform(step.do);
  }
  return steps.filter((step) => Object.keys(step.actions).length > 1).length < 4 ? 'dull' : { charts, steps };
}

// XState reports the error of a child that has no parent left by throwing it from a timer.
process.on('uncaughtException', (error) => {
  if (!/^(failed|Unable to send|Attempted to forward)/.test(error.message)) throw error;
});
