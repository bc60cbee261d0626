"""Finding, launching and driving QEMU."""
