// Records what XState does with random charts, as JSON Lines. In an empty folder:
//
//     npm install xstate5@npm:xstate@5.33.4 xstate6@npm:xstate@6.0.0-alpha.52
//     node record.mjs KIND COUNT FIRST_SEED
//
// KIND is `structure`, `timers`, `invokes` or `children`. The last needs only XState 5.
import { dice } from './common.mjs';

const [kind, count, firstSeed] = [process.argv[2], +process.argv[3], +process.argv[4]];
const { record } = await import(kind === 'children' ? './children.mjs' : './single.mjs');

console.warn = () => {};
const tally = { kept: 0 };
const note = (reason) => void (tally[reason] = (tally[reason] ?? 0) + 1);
for (let seed = firstSeed; tally.kept < count; seed++) {
  const result = await record(kind, dice(seed), note);
  note(typeof result === 'string' ? result : 'kept');
  if (typeof result !== 'string') console.log(JSON.stringify({ name: `${kind}-${seed}`, ...result }));
}
console.error(kind, JSON.stringify(tally));
