"""Engines, files and transfers."""
