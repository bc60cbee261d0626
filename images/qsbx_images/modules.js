// What makes a module's code a cell: TypeScript's types, `import` and `export` are taken out.
"use strict";

const { createRequire } = require("node:module");
const vm = require("node:vm");

const LOADED = 'globalThis[Symbol.for("qsbx.modules")]';
const fromSystem = createRequire(__filename);

/** @param {string} code */
function withoutTypes(code) {
  const ts = fromSystem("typescript");
  // A later cell may use an import. TypeScript 4 and 5 each have their own word for keeping it.
  const keep = { preserveValueImports: true, verbatimModuleSyntax: true };
  const compilerOptions = { target: "esnext", module: "esnext", ...keep };
  const made = ts.transpileModule(code, { compilerOptions, reportDiagnostics: true });
  for (const { file, messageText } of made.diagnostics)
    if (file) throw new SyntaxError(ts.flattenDiagnosticMessageText(messageText, "\n"));
  return String(made.outputText);
}

/**
 * Import as a file in the working folder would.
 * @param {string} name
 * @param {Record<string, string>} attributes
 */
function load(name, attributes) {
  const importModuleDynamically = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
  const options = { filename: `${process.cwd()}/cell.js`, importModuleDynamically };
  const source = `import(${JSON.stringify(name)}, ${JSON.stringify({ with: attributes })})`;
  return vm.runInThisContext(source, options);
}

/**
 * Load a cell's imports, and return it with declarations in their place and its lines as they were.
 * @param {string} code
 */
async function withoutImports(code) {
  if (!/\b(import|export)\b/.test(code)) return code;
  let statements;
  try {
    statements = fromSystem("acorn").parse(code, { ecmaVersion: "latest", sourceType: "module" }).body;
  } catch {
    return code; // It may be a script. If not, Node says what is wrong.
  }
  /** @param {{ name?: string, value?: string }} node */
  const text = (node) => node.name ?? node.value;
  const modules = [];
  let [declarations, rest, at] = ["", "", 0];
  for (const node of statements) {
    if (node.type === "ImportDeclaration") {
      /** @type {Record<string, string>} */
      const attributes = {};
      for (const { key, value } of node.attributes ?? []) attributes[`${text(key)}`] = value.value;
      const loaded = await load(node.source.value, attributes);
      for (const { type, imported, local } of node.specifiers) {
        const name = type === "ImportDefaultSpecifier" ? "default" : imported && text(imported);
        if (name && !(name in loaded))
          throw new SyntaxError(`the module '${node.source.value}' does not export '${name}'`);
        const index = modules.push(name ? loaded[name] : loaded) - 1;
        declarations += `const ${local.name} = ${LOADED}[${index}]; `;
      }
    } else if (node.type !== "ExportNamedDeclaration") continue;
    const end = node.declaration?.start ?? node.end;
    rest += `${code.slice(at, node.start)};${code.slice(node.start, end).replace(/[^\n]/g, "")}`;
    at = end;
  }
  Reflect.set(globalThis, Symbol.for("qsbx.modules"), modules);
  return declarations + rest + code.slice(at);
}

module.exports = { withoutImports, withoutTypes };
