"""Streams a module's weights from their files while it runs."""
