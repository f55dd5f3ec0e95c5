"""Plugins: the hooks, what the installed ones offer, and choosing a backend, an importer or an exporter."""
