"""The server behind `qsbx mcp`. A tool is a method, and its docstring is for the model."""
