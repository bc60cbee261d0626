"""Adapters for agent runtimes. Each module needs its extra; see docs/integrations.md."""
