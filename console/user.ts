import { createContext } from "preact";
import { useContext } from "preact/hooks";

import type { Schemas } from "./api";

export const User = createContext<Schemas["TokenInfo"] | null>(null);

/** What to offer the user. The server decides what they may do. */
export function useUser() {
  const token = useContext(User)!;
  const has = (scope: (typeof token.scopes)[number]) => token.scopes.includes(scope);
  const isOperator = !token.tenant && !token.sandbox;
  return {
    token,
    isOperator,
    exec: has("exec"),
    manage: has("manage"),
    admin: has("admin") && isOperator,
  };
}
