"""Patches this Python, for `headrace run`, which puts this folder on PYTHONPATH.

Every Python that the program starts runs this file, whatever its version or environment. So it
keeps to syntax that all of them read, and imports little.
"""

import os
import sys

_folder = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [each for each in sys.path if each != _folder]

_places = None
if sys.version_info >= (3, 10):  # noqa: UP036
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    _places = getattr(find_spec("headrace"), "submodule_search_locations", None)

# PYTHONPATH may lead to a Headrace that was built for another Python.
if _places and PathFinder.find_spec("_core", list(_places)):
    # Importing it by name would import all of Headrace first.
    _spec = PathFinder.find_spec("headrace._patch", list(_places))
    if _spec and _spec.loader:
        if _spec.name not in sys.modules:
            sys.modules[_spec.name] = module_from_spec(_spec)
            _spec.loader.exec_module(sys.modules[_spec.name])
        from headrace._patch import patch
        from headrace._patch.closing_line import report_to_terminal

        report_to_terminal()
        patch()
elif os.environ.get("HEADRACE_RUN_TALLY", "").startswith(str(os.getpid()) + " "):
    sys.stderr.write("headrace: not sped up, since " + sys.executable + " lacks Headrace\n")

# The environment's own sitecustomize takes this one's place. If there is none, `site` expects the
# error, and ignores it.
_this = sys.modules.pop(__name__)
__import__(__name__)
