"""Ignore files, with what each leaves out. test_docker.py checks these against Docker itself."""

PATHS = [".env", "#x", "a.log", "a+b", "b1", "src/.env", "src/b.log", "src/deep/c.log", "src/main"]
CASES = {
    "\ufeff.env\r\n#x\r\n\r\n  /src/./deep/  \r\n": ".env src/deep/c.log",
    "*.log\n*/.env\na+b": "a.log src/.env a+b",
    "**/*.log\n!src/deep": "a.log src/b.log src/deep/c.log",
    "src\n!src/deep": "src/.env src/b.log src/main",
    "src\n!src/deep/c.log\nsrc/deep": "src/.env src/b.log src/main",
    "**.log\n #x": "a.log src/b.log src/deep/c.log #x",
    "*\n! src/**/*.log\n!b?\nsrc/b*": ".env #x a.log a+b src/.env src/b.log src/main",
    "src/**\n!**/main\n[a-b][^+]\n\\#x": "src/.env src/b.log src/deep/c.log b1 #x",
    "!a.log\n.\n../a.log\nsr": "",
}
