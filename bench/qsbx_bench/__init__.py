"""`qsbx bench`: latency and throughput, measured through the public API."""
