import { createRequire } from 'node:module';

// XState is looked for in the current folder, so that nothing has to be installed in the repository.
export const installed = createRequire(`${process.cwd()}/`);

export function dice(seed) {
  let s = Math.imul(seed, 2654435761) >>> 0;
  const next = () => {
    s = (s + 0x6d2b79f5) >>> 0;
    let t = Math.imul(s ^ (s >>> 15), s | 1);
    t ^= t + Math.imul(t ^ (t >>> 7), t | 61);
    return ((t ^ (t >>> 14)) >>> 0) / 2 ** 32;
  };
  const int = (lo, hi) => lo + Math.floor(next() * (hi - lo + 1));
  return { int, odds: (p) => next() < p, pick: (xs) => xs[int(0, xs.length - 1)] };
}

export const evaluate = (source, context) => new Function('context', `return ${source}`)(context);
export const rewrite = (x, f) => f(Array.isArray(x) ? x.map((y) => rewrite(y, f))
  : x && typeof x === 'object' ? Object.fromEntries(Object.entries(x).map(([k, y]) => [k, rewrite(y, f)])) : x);

// Timers fire in order of due time, then of scheduling, and time stands at each one as it fires.
// `onFire` is told whether another timer is due at the same time.
export function virtualClock(onFire = () => {}) {
  const timers = new Map();
  let now = 0, serial = 0;
  return {
    now: () => now,
    setTimeout: (fire, delay) => (timers.set(++serial, { due: now + delay, fire }), serial),
    clearTimeout: (id) => timers.delete(id),
    advance(ms) {
      const until = now + ms;
      for (;;) {
        const [id, timer] = [...timers].sort((a, b) => a[1].due - b[1].due || a[0] - b[0])[0] ?? [];
        if (!timer || timer.due > until) break;
        timers.delete(id);
        now = timer.due;
        onFire([...timers.values()].some((other) => other.due === now));
        timer.fire();
      }
      now = until;
    },
  };
}
