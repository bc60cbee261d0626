// A program for E2B's JavaScript SDKs.
import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";

const sb = await Sandbox.create({ metadata: { by: "node" }, timeoutMs: 1_200_000 });
const events = [];
const watcher = await sb.files.watchDir(".", (event) => events.push(event.name));
await sb.files.write("note", "é");
while (!events.includes("note")) await new Promise((done) => setTimeout(done, 100));
await watcher.stop();
assert.equal((await sb.commands.run("cat note")).stdout, "é");
await assert.rejects(sb.commands.run("exit 3"), { exitCode: 3 });
assert.equal((await sb.files.getInfo("note")).size, 2);
await assert.rejects(sb.files.read("absent"), /No such file/);

assert.equal((await sb.runCode("x = 6 * 7", { language: "js", timeoutMs: 600_000 })).text, "42");
await sb.pause();
const [listed] = await Sandbox.list({ query: { metadata: { by: "node" } } }).nextItems();
assert.equal(listed.state, "paused");
const resumed = await Sandbox.connect(listed.sandboxId);
assert.equal((await resumed.runCode("x", { language: "js" })).text, "42");
await resumed.kill();
assert.equal(await sb.isRunning(), false);
