// One Bash that runs cells in turn, so that its variables, functions and folder last.
"use strict";

const { spawn } = require("node:child_process");
const crypto = require("node:crypto");
const fs = require("node:fs");

// Node gives a child sockets, on which /dev/stdout cannot be opened. These are pipes.
// A trap for INT that returned would never run again, so it sets another that leaves each function.
const START = `exec 18> >(trap '' INT; exec cat) 19> >(trap '' INT; exec cat >&2)
exec >&18 2>&19
set -o functrace
trap 'trap "[[ \\\${BASH_SOURCE-} ]] && return 130 2>/dev/null || :" DEBUG' INT
`;

/**
 * Return a function that runs a cell, and gives its exit status once its output has been written.
 * @param {string} file Where to keep the cell that is running.
 * @returns {(code: string) => Promise<number>}
 */
function startBash(file) {
  const bash = spawn("bash", ["--noprofile", "--norc"]);
  const id = crypto.randomUUID();
  const mark = Buffer.from(`\0${id}`);
  const settlers = [0, 1].map(() => /** @type {(status: number) => void} */ (() => {}));
  bash.on("exit", (status) => setTimeout(() => process.exit(status ?? 1), 100));
  bash.stdin.on("error", () => {});
  bash.stdin.write(START);
  /** @type {const} */ (["stdout", "stderr"]).forEach((name, index) => {
    let held = Buffer.alloc(0);
    bash[name].on("data", (data) => {
      held = Buffer.concat([held, data]);
      const found = held.indexOf(mark);
      const last = found < 0 ? held.lastIndexOf(0) : found;
      const mayBeMark = found >= 0 || mark.indexOf(held.subarray(last)) === 0;
      const end = last >= 0 && mayBeMark ? last : held.length;
      if (end) process[name].write(held.subarray(0, end));
      held = held.subarray(end);
      if (found >= 0 && held.length >= mark.length + 3) {
        settlers[index](Number(held.subarray(mark.length, mark.length + 3).toString()));
        const after = held.subarray(mark.length + 3);
        held = Buffer.alloc(0);
        if (after.length) process[name].write(after);
      }
    });
  });
  return async (code) => {
    fs.writeFileSync(file, code);
    const ends = settlers.map((_, index) => new Promise((settle) => (settlers[index] = settle)));
    const say = `builtin printf '\\0%s%3d' ${id} $?`;
    bash.stdin.write("trap - DEBUG\n");
    bash.stdin.write(`builtin source ${file} </dev/null; { ${say} >&18; ${say} >&19; } 2>/dev/null\n`);
    return (await Promise.all(ends))[0];
  };
}

module.exports = { startBash };
