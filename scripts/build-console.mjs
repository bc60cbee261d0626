// Builds console/ into qsbx/_web/static, which is committed so that users need no Node.
// With --check, it only compares. It also writes the API's types, for the type checker.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";

import { build } from "esbuild";
import openapi, { astToString } from "openapi-typescript";

const OUT = "qsbx/_web/static";
const LIBRARIES = ["preact", "@xterm/xterm", "@xterm/addon-fit"];

const dump = "import json, qsbx._web.app as a; print(json.dumps(a.Api().openapi()))";
const schema = JSON.parse(execFileSync(".venv/bin/python", ["-c", dump], { encoding: "utf8" }));
const types = await openapi(schema, { defaultNonNullable: false });
fs.writeFileSync("console/schema.d.ts", astToString(types));

const built = await build({
  entryPoints: ["console/main.tsx"],
  outdir: OUT,
  chunkNames: "[name]",
  bundle: true,
  splitting: true,
  minify: true,
  format: "esm",
  target: "es2023",
  lineLimit: 200,
  write: false,
});
const files = new Map(built.outputFiles.map((file) => [path.basename(file.path), file.text]));
for (const name of ["index.html", "icon.svg"]) {
  files.set(name, fs.readFileSync(`console/${name}`, "utf8"));
}
const licences = LIBRARIES.map((name) => {
  const { version } = JSON.parse(fs.readFileSync(`node_modules/${name}/package.json`, "utf8"));
  return `${name} ${version}\n\n${fs.readFileSync(`node_modules/${name}/LICENSE`, "utf8")}`;
});
files.set("licences.txt", licences.join("\n\n"));

if (process.argv.includes("--check")) {
  const names = fs.readdirSync(OUT);
  const differs = (name) => files.get(name) !== fs.readFileSync(`${OUT}/${name}`, "utf8");
  if (names.length !== files.size || names.some(differs)) {
    console.error(`${OUT} is out of date: run \`npm run build\``);
    process.exitCode = 1;
  }
} else {
  fs.rmSync(OUT, { recursive: true, force: true });
  fs.mkdirSync(OUT);
  for (const [name, text] of files) fs.writeFileSync(`${OUT}/${name}`, text);
}
