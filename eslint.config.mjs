import js from "@eslint/js";
import hooks from "eslint-plugin-react-hooks";
import typescript from "typescript-eslint";

export default [
  { ignores: [".venv/", ".cache/", "qsbx/_web/static/", "console/schema.d.ts"] },
  js.configs.recommended,
  // TypeScript knows which names exist.
  { rules: { "no-undef": "off" } },
  { files: ["**/*.js"], languageOptions: { sourceType: "commonjs" } },
  ...typescript.config({
    files: ["console/**/*.{ts,tsx}"],
    extends: [typescript.configs.recommendedTypeChecked, hooks.configs["recommended-latest"]],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      "react-hooks/exhaustive-deps": "error",
      "no-restricted-syntax": [
        "error",
        {
          selector: ":matches(Identifier, JSXIdentifier)[name=/innerHTML|outerHTML|srcdoc/i]",
          message: "What comes from a guest or a user is text.",
        },
      ],
    },
  }),
];
