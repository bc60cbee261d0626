// A Jupyter kernel on Node.js: for JavaScript, or by its second argument TypeScript or Bash.
//
// Cells run as they do in a browser's console: `await` works at the top, and a name can be declared
// again. An interrupt ends a cell, busy or waiting, and keeps the variables.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const util = require("node:util");
const vm = require("node:vm");

const { startBash } = require("./bash.js");
const { withoutImports, withoutTypes } = require("./modules.js");

/** @typedef {{ header: Record<string, string>, content: Record<string, unknown> }} Request */

const MORE = 1;
const LONG = 2;
const COMMAND = 4;
const GREETING = Buffer.alloc(64);
GREETING.write("\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL", "latin1");
const DELIMITER = "<IDS|MSG>";
const BYTES = /** @type {BufferEncoding} */ ("buffer");
const INTERRUPT = { name: "Interrupted", message: "the cell was interrupted" };

const connection = JSON.parse(fs.readFileSync(process.argv[2], "utf8"));
const language = process.argv[3] ?? "javascript";
const inBash = language === "bash" ? startBash(`${process.argv[2]}.cell`) : undefined;
const sessionId = crypto.randomUUID();
const session = new inspector.Session();
/** @type {Set<net.Socket>} */
const subscribers = new Set();
const unsent = new Set();
let parent = {};
let count = 0;
let queue = Promise.resolve();
let interrupt = () => {};

/** @param {number} flags @param {Buffer} body */
function frame(flags, body) {
  const head = Buffer.alloc(9);
  head[0] = flags | LONG;
  head.writeBigUInt64BE(BigInt(body.length), 1);
  return Buffer.concat([body.length < 256 ? Buffer.from([flags, body.length]) : head, body]);
}

/** @param {(string | Buffer)[]} parts */
function encode(parts) {
  const last = parts.length - 1;
  return Buffer.concat(parts.map((part, n) => frame(n < last ? MORE : 0, Buffer.from(part))));
}

/**
 * Serve one of the kernel's ZeroMQ sockets.
 * @param {string} name
 * @param {string} kind
 * @param {(parts: Buffer[], socket: net.Socket) => void} receive
 */
function listen(name, kind, receive) {
  const ready = `\x05READY\x0bSocket-Type\0\0\0${String.fromCharCode(kind.length)}${kind}`;
  const server = net.createServer({ noDelay: true }, (socket) => {
    let unread = Buffer.alloc(0);
    let start = GREETING.length;
    /** @type {Buffer[]} */
    let parts = [];
    socket.write(Buffer.concat([GREETING, frame(COMMAND, Buffer.from(ready))]));
    socket.on("error", () => {});
    socket.on("close", () => subscribers.delete(socket));
    socket.on("data", (data) => {
      unread = Buffer.concat([unread, data]);
      while (unread.length >= start + (unread[start] & LONG ? 9 : 2)) {
        const flags = unread[start];
        const body = start + (flags & LONG ? 9 : 2);
        const size = flags & LONG ? Number(unread.readBigUInt64BE(start + 1)) : unread[start + 1];
        if (unread.length < body + size) break;
        if (!(flags & COMMAND)) parts.push(unread.subarray(body, body + size));
        [unread, start] = [unread.subarray(body + size), 0];
        if (!(flags & (COMMAND | MORE))) {
          receive(parts, socket);
          parts = [];
        }
      }
    });
  });
  const port = connection[`${name}_port`];
  if (connection.transport === "ipc") server.listen(`${connection.ip}-${port}`);
  else server.listen(port, connection.ip);
}

/** @param {(string | Buffer)[]} fields */
function sign(fields) {
  if (!connection.key) return "";
  const hmac = crypto.createHmac(connection.signature_scheme.replace("hmac-", ""), connection.key);
  fields.forEach((field) => hmac.update(field));
  return hmac.digest("hex");
}

/** @param {string} type @param {object} content @param {object} to */
function message(type, content, to) {
  const header = {
    msg_id: crypto.randomUUID(),
    msg_type: type,
    session: sessionId,
    username: "",
    date: new Date().toISOString(),
    version: "5.3",
  };
  const fields = [header, to, {}, content].map((field) => JSON.stringify(field));
  return encode([DELIMITER, sign(fields), ...fields]);
}

/** @param {string} type @param {object} content */
function publish(type, content, to = parent) {
  const data = message(type, content, to);
  // An interrupt can end this anywhere. Within `write`, that would leave the stream busy for ever.
  subscribers.forEach((socket) => {
    const held = { data };
    unsent.add(held);
    socket._write(data, BYTES, () => unsent.delete(held));
  });
}

/**
 * Evaluate code, and give its value or its exception to `settle`.
 * @param {string} code
 * @param {(failed: boolean, value: unknown) => void} settle
 */
function evaluate(code, settle) {
  const objectGroup = `cell-${count}`;
  const expression = `${code}\n//# sourceURL=${objectGroup}`;
  /** @type {inspector.Runtime.EvaluateParameterType & { replMode: boolean }} */
  const options = { expression, objectGroup, replMode: true, awaitPromise: true };
  session.post("Runtime.evaluate", options, (error, reply) => {
    if (error) return settle(true, /terminated/.test(error.message) ? INTERRUPT : error);
    const thrown = reply.exceptionDetails?.exception;
    const { objectId, value, unserializableValue } = thrown ?? reply.result;
    // The inspector gives only a reference, which it can pass to a function.
    Reflect.set(globalThis, Symbol.for("qsbx.take"), settle.bind(null, thrown !== undefined));
    /** @type {inspector.Runtime.EvaluateParameterType} */
    const take = { expression: 'this[Symbol.for("qsbx.take")]', objectGroup };
    session.post("Runtime.evaluate", take, (_, found) => {
      session.post("Runtime.callFunctionOn", {
        objectId: found.result.objectId,
        functionDeclaration: "function (value) { this(value); }",
        arguments: [objectId ? { objectId } : { value, unserializableValue }],
      });
    });
    session.post("Runtime.releaseObjectGroup", { objectGroup });
  });
}

/** @param {string} code @returns {Promise<[boolean, unknown]>} */
function interruptibly(code) {
  return new Promise((resolve) => {
    interrupt = () => resolve([true, INTERRUPT]);
    const start = () => evaluate(code, (failed, value) => resolve([failed, value]));
    Reflect.set(globalThis, Symbol.for("qsbx.start"), start);
    try {
      vm.runInThisContext('this[Symbol.for("qsbx.start")]()', { breakOnSigint: true });
    } catch {
      interrupt();
    }
  });
}

/** @param {string} code @returns {Promise<[boolean, unknown]>} */
async function run(code) {
  if (inBash) {
    const status = await inBash(code);
    return status ? [true, { name: "ExitStatus", message: status }] : [false, undefined];
  }
  try {
    const script = await new Promise((resolve, reject) => {
      interrupt = () => reject(INTERRUPT);
      withoutImports(language === "typescript" ? withoutTypes(code) : code).then(resolve, reject);
    });
    return await interruptibly(script);
  } catch (error) {
    return [true, error];
  }
}

/** @param {unknown} error */
function describeError(error) {
  const { name = "Error", message = util.inspect(error), stack } = Object(error);
  const lines = String(stack ?? `${name}: ${message}`).split("\n");
  const own = lines.findIndex((line) => line.includes("node:inspector"));
  const traceback = own < 0 ? lines : lines.slice(0, own);
  return { ename: String(name), evalue: String(message), traceback };
}

/**
 * Return a value's forms by MIME type.
 * @param {unknown} value
 */
function bundle(value) {
  const forms = Object(value)[Symbol.for("Jupyter.display")]?.call(value);
  return { "text/plain": util.inspect(value, { depth: 4 }), ...forms };
}

/** @param {Request} request */
async function execute({ header, content }) {
  parent = header;
  count += 1;
  publish("execute_input", { code: content.code, execution_count: count });
  let [failed, value] = await run(String(content.code));
  try {
    if (!failed && value !== undefined) {
      publish("execute_result", { data: bundle(value), metadata: {}, execution_count: count });
    }
  } catch (error) {
    [failed, value] = [true, error];
  }
  if (!failed) return { status: "ok", execution_count: count, user_expressions: {}, payload: [] };
  publish("error", describeError(value));
  return { status: "error", execution_count: count, ...describeError(value) };
}

/** @type {Record<string, (request: Request) => object>} */
const handlers = {
  execute_request: execute,
  kernel_info_request: () => ({
    status: "ok",
    protocol_version: "5.3",
    implementation: "qsbx",
    implementation_version: "1",
    language_info: { name: language },
    banner: `Node.js ${process.version}`,
  }),
  shutdown_request: ({ content }) => {
    setTimeout(() => process.exit(), 100);
    return { status: "ok", restart: content.restart };
  },
};

/** @param {Buffer[]} parts @param {net.Socket} socket */
async function answer(parts, socket) {
  const [signature, ...rest] = parts.slice(parts.findIndex((part) => `${part}` === DELIMITER) + 1);
  const fields = rest.slice(0, 4);
  const expected = Buffer.from(sign(fields));
  if (signature?.length !== expected.length || !crypto.timingSafeEqual(signature, expected)) return;
  const [header, , , content] = fields.map((field) => JSON.parse(field.toString()));
  publish("status", { execution_state: "busy" }, header);
  try {
    if (Object.hasOwn(handlers, header.msg_type)) {
      const reply = await handlers[header.msg_type]({ header, content });
      socket.write(message(header.msg_type.replace("_request", "_reply"), reply, header));
    }
  } finally {
    publish("status", { execution_state: "idle" }, header);
  }
}

for (const name of /** @type {const} */ (["stdout", "stderr"])) {
  const decoder = new TextDecoder();
  /** @param {string | Uint8Array} data @param {unknown[]} rest */
  process[name].write = (data, ...rest) => {
    const text = typeof data === "string" ? data : decoder.decode(data, { stream: true });
    publish("stream", { name, text });
    const done = rest.at(-1);
    if (typeof done === "function") process.nextTick(done);
    return true;
  };
}

Object.assign(globalThis, {
  require: createRequire(`${process.cwd()}/`),
  /**
   * Show something, given its forms by MIME type.
   * @param {Record<string, unknown>} forms
   */
  display(forms) {
    const entries = Object.entries(forms).map(([type, form]) => [
      type,
      form instanceof Uint8Array ? Buffer.from(form).toString("base64") : form,
    ]);
    publish("display_data", { data: Object.fromEntries(entries), metadata: {} });
  },
});
process.on("SIGINT", () => interrupt());
process.on("uncaughtException", (error) => console.error("Uncaught", error));

session.connect();
listen("iopub", "PUB", (_, socket) => subscribers.add(socket));
listen("hb", "REP", (parts, socket) => socket.write(encode(parts)));
listen("stdin", "ROUTER", () => {});
listen("control", "ROUTER", answer);
listen("shell", "ROUTER", (parts, socket) => {
  queue = queue.then(() => answer(parts, socket)).catch(console.error);
});
