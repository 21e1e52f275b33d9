"""Engines, files and transfers."""

from headrace._io import botocore_key

botocore_key.register()
