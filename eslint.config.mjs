import js from "@eslint/js";

export default [
  { ignores: [".venv/", ".cache/"] },
  js.configs.recommended,
  // TypeScript knows which names exist.
  { rules: { "no-undef": "off" } },
  { files: ["**/*.js"], languageOptions: { sourceType: "commonjs" } },
];
